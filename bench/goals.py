"""Figures beside their goals: the table and the chart of docs/performance.md."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from bench.report import markdown_table, ratio
from bench.settings import ROOT

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".png")
HEADERS = ("work", "on", "ortopt", "beside", "ratio", "goal", "met")
GENERATED = re.compile(r"(?<=<!-- goals -->\n).*?(?=<!-- end -->)", re.DOTALL)


class Figure(NamedTuple):
    work: str
    on: str
    ours: str
    beside: str
    ratio: float  # Above 1 is in ortopt's favour.
    goal: float  # The least ratio that meets it.

    def margin(self) -> float:
        return self.ratio / self.goal

    def cells(self) -> list[str]:
        return [*self[:4], ratio(self.ratio), ratio(self.goal), "yes" if self.margin() >= 1 else "**no**"]


def _read_table(text: str) -> list[Figure]:
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return [
        Figure(work, on, ours, beside, float(own[:-1]), float(goal[:-1]))
        for work, on, ours, beside, own, goal, _ in rows[2:]
    ]


def _draw(figures: Sequence[Figure]) -> None:
    import matplotlib.figure

    chart = matplotlib.figure.Figure(figsize=(9, 1 + len(figures) / 5), layout="constrained")
    axes, places = chart.subplots(), range(len(figures))
    colors = ["#3b7ea1" if figure.margin() >= 1 else "#c4452d" for figure in figures]
    axes.barh(places, [figure.ratio - 1 for figure in figures], left=1, color=colors)
    axes.scatter([figure.goal for figure in figures], places, marker="|", color="black", label="goal", zorder=2)
    axes.set_yticks(places, [f"{f.work}: {f.on} ({f.beside.split()[0]})" for f in figures], fontsize=8)
    axes.set(xscale="log", xlabel="times better than what stands in brackets; red misses its goal")
    axes.set_ylim(len(figures), -1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.legend()
    chart.savefig(CHART, dpi=90)


def write_page(measured: Sequence[Figure], machine: str) -> None:
    """The rows of suites that did not run stay as they are."""
    page = PAGE.read_text()
    by_name = {figure[:2]: figure for figure in (*_read_table(GENERATED.findall(page)[0]), *measured)}
    works = [work for work, _ in by_name]
    figures = sorted(by_name.values(), key=lambda figure: works.index(figure.work))
    table = markdown_table(HEADERS, [figure.cells() for figure in figures], text_columns=4)
    PAGE.write_text(GENERATED.sub(lambda _: f"{machine}\n\n{table}\n", page))
    _draw(figures)
