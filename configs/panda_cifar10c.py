_base_ = [
    '_base_/methods/panda.py',
    '_base_/backbones/vit_b16.py',
    '_base_/datasets/cifar10c.py',
    '_base_/runtime.py',
]

model = dict(backbone=_base_.pop('backbone'))
test_dataloader = dict(batch_size=100)
