"""Integrations with Flower and Slurm. Each needs an optional dependency, and is imported only when it is used."""
