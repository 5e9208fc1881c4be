"""The commands. A command's module has a `main` that takes the parsed arguments, calls the library, and prints."""
