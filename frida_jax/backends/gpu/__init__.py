"""Formulations for GPUs: they minimize memory traffic under `vmap`, and use no scatter."""
