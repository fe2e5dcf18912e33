_base_ = '../loader.py'

test_dataloader = dict(dataset=dict(type='CIFAR100C', data_root='data', severity=5))
