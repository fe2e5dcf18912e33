"""The parts of the stage `TaughtLabels`."""
