model = dict(
    type='CLIPTTA',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}']),
    optimizer=dict(type='Adam', lr=1e-4),
    steps=10,
    per_class=4,
    replay=40,
)
