_base_ = [
    '_base_/methods/adaprompt_paper.py',
    '_base_/backbones/vit_b16.py',
    '_base_/datasets/cifar100c.py',
    '_base_/runtime.py',
]

model = dict(backbone=_base_.pop('backbone'))
