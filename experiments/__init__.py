"""Benchmarks and experiments: thin scripts over the library."""
