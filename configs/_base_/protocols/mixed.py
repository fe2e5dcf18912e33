protocol = dict(mixed=True)
