"""Files of earlier releases, upgraded as they are read."""
