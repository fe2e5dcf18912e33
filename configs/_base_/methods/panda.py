model = dict(
    type='Panda',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    beta=0.6,
)
