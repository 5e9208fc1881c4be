"""The GPU kit: checks and measurements that need a GPU."""
