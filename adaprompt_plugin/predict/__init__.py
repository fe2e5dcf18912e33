"""A user's own images, from finding them to writing what was predicted."""
