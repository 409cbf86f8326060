"""Install or update a conda environment without conda: py-rattler, from PyPI, solves and links it."""

import argparse
import asyncio
import os
from pathlib import Path

import rattler
import yaml


async def install(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text())
    installed = [rattler.PrefixRecord.from_path(record) for record in prefix.glob("conda-meta/*.json")]
    records = await rattler.solve(
        environment["channels"],
        environment["dependencies"],
        locked_packages=installed,  # What is there keeps its version, so an update forces no rebuild.
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, installed_packages=installed, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path)
    arguments = parser.parse_args()
    asyncio.run(install(arguments.environment_file, arguments.prefix.resolve()))
    os._exit(0)  # rattler's threads may outlive the call, and can abort an interpreter that is shutting down.


if __name__ == "__main__":
    main()
