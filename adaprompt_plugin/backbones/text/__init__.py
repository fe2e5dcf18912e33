"""The text tower, and encoding many prompts through it quickly."""
