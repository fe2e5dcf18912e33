"""Our own methods for any folder: `auto` and `auto_tower`."""
