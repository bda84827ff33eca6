"""Benchmarks and the baselines that they compare with."""
