model = dict(
    type='Tent',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    optimizer=dict(type='Adam', lr=1e-3),
)
