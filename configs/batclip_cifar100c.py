_base_ = [
    '_base_/methods/batclip.py',
    '_base_/backbones/vit_b16.py',
    '_base_/datasets/cifar100c.py',
    '_base_/runtime.py',
]

model = dict(backbone=_base_.pop('backbone'), optimizer=dict(type='Adam', lr=5e-4))
test_dataloader = dict(batch_size=200)
