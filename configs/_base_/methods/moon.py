model = dict(type='MOON', prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']))
