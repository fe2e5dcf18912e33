"""Metrics, the result record and its table."""
