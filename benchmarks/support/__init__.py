"""Models, data sets, reference implementations and timing shared by the benchmarks."""
