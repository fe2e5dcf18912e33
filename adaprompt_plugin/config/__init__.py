"""Loading a config, filling in its defaults, checking it, and describing the run."""
