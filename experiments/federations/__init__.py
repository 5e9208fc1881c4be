"""Measures `Monitor` and `frida-jax detect`."""
