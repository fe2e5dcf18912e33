_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='DemoDigits', severity=3))
