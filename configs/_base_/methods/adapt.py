model = dict(
    type='ADAPT',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    slots=16,
    alpha=0.9,
    scale=10.0,
)
