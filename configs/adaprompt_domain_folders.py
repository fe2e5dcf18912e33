_base_ = [
    '_base_/methods/adaprompt.py',
    '_base_/backbones/vit_b16.py',
    '_base_/datasets/domain_folders.py',
    '_base_/runtime.py',
]

model = dict(backbone=_base_.pop('backbone'))
