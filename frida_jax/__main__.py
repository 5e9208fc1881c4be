"""Runs the `frida-jax` command as `python -m frida_jax`."""

from frida_jax.cli.main import main

raise SystemExit(main())
