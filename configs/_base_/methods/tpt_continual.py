_base_ = 'tpt.py'

model = dict(continual=True)
