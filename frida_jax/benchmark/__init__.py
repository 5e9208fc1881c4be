"""Measures the throughput of an experiment's rounds, training and detectors on this machine."""
