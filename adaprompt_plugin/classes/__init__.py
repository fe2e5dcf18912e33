"""Class names: reading them from lists, and turning them into the words of a prompt."""
