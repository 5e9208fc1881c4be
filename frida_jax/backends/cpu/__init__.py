"""Formulations for CPUs: feature maps with the batch last, and products that take XLA's fast kernel."""
