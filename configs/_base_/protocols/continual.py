protocol = dict(reset=False)
