"""The built-in detectors, one file for each family."""
