protocol = dict(unknown=0.2)
