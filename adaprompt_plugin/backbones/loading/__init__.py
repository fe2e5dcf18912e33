"""Finding and loading weights, in the formats that people have them in."""
