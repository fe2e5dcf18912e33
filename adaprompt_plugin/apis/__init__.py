"""The plugin, driven from a program."""
