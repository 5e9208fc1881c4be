"""A simulated federation: its state, its round, and the loops that run it on the host."""
