protocol = dict(batch_size=1)
