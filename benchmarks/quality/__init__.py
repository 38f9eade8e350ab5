"""Benchmarks of correctness and output quality on trained models."""
