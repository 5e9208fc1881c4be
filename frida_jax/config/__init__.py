"""Builds an `Experiment` from a config. No lower layer reads a config."""
