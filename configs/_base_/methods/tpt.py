model = dict(
    type='TPT',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    optimizer=dict(type='AdamW', lr=0.005),
    views=64,
)
