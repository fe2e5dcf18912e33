"""Finding pictures, decoding them, and knowing them by their content."""
