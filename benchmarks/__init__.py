"""Benchmarks: the scripts that produce the figures in docs/benchmarks.md."""
