# This project's own method, not the paper's: see docs/methods/adaprompt_plus.md.
_base_ = 'adaprompt_paper.py'  # A growing buffer gains nothing here.

model = dict(
    type='AdaPromptPlus',
    class_prior='detect',
    discriminant=5.0,
    calibrate=True,
    local_prior=True,
    memory=4096,
    interval=64,
)
