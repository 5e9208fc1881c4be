"""The implementations that the speed benchmark compares."""
