model = dict(
    type='TDA',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    alpha=2.0,
    beta=5.0,
)
