protocol = dict(classes=3)
