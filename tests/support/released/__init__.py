"""What the releases wrote and predicted: 7e74a9e by `write.py`, and d2ccf5f by `write_second.py`.

The archives, `weights.npz` and the two JSON files are a record: a change that disagrees with them
has broken a promise, so they are never written again with later code. From `interface.json`
we have removed the names that neither the docs nor the configs of d2ccf5f show.
"""
