model = dict(
    type='ZERO',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    views=64,
    keep=0.3,
)
