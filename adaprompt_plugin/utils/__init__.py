"""Errors, logging, files, devices and signals. Nothing here knows about images or models."""
