"""Utilities that every other layer uses: pytree arithmetic, statistics, random keys, options, errors and caches."""
