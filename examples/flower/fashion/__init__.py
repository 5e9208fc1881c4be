"""A Flower app with PyTorch clients."""
