"""Reading from buckets, archives and videos. `images/opening.py` is the way in."""
