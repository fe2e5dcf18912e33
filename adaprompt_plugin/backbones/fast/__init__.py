"""The quicker, less exact towers of `--fast`."""
