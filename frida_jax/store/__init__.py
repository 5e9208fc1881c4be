"""The result directory: its format, and writes that leave it consistent after any interruption."""
