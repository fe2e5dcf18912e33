# A toy model on shifted digits. Nothing is downloaded.
_base_ = ['_base_/methods/adaprompt.py', '_base_/datasets/digits.py', '_base_/runtime.py']

model = dict(backbone=dict(type='DemoCLIP'))
test_dataloader = dict(batch_size=32)
default_hooks = dict(
    adaptation=dict(
        epilogue='The demo model is a toy, trained on 600 digits: its figures say nothing about '
        'CLIP.\nFor the real benchmark, which downloads CLIP and CIFAR-10-C (3.5 GB), run:\n\n'
        '    python tools/test.py configs/adaprompt_cifar10c.py\n'
    )
)
