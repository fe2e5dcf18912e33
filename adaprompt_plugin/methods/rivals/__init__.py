"""Published methods to compare with, one in each file."""
