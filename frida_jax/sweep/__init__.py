"""Groups runs by their array shapes, maps each group to the devices, and executes it."""
