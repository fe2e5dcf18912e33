_base_ = [
    '_base_/methods/ramen.py',
    '_base_/backbones/vit_b16.py',
    '_base_/datasets/cifar100c.py',
    '_base_/runtime.py',
]

model = dict(backbone=_base_.pop('backbone'), capacity=750, neighbours=5)
test_dataloader = dict(batch_size=100)
