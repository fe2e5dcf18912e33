# The authors' code, where it differs from their paper.
_base_ = 'adaprompt_paper.py'

model = dict(
    ensemble='logits',
    labels_from='reset',
    loss='double_softmax',
    buffer=dict(replace_ties=True),
    reset_keeps_prompts=True,
)
