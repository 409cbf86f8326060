// Tunes malloc for a process that builds a graph of many small objects and then ends.
#pragma once

namespace ortopt::cli {

// Call this first. Page faults would otherwise take a tenth of a run.
void PutHeapInHugePages();

}  // namespace ortopt::cli
