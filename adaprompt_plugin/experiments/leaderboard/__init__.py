"""The measurements behind the tables in docs/measurements, kept as records."""
