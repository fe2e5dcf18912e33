protocol = dict(gradual=True, reset=False)
