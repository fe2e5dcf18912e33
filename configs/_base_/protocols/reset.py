protocol = dict(reset=True)
