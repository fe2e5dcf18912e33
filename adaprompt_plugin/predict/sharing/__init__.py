"""Encoding shared out: torchrun's ranks or Slurm's tasks fill the cache, and one fit follows."""
