model = dict(
    type='ECALP',
    prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']),
    nodes=2048,
)
