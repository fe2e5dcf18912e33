model = dict(type='ZeroShot', prompts=dict(type='PromptEnsemble', templates=['a photo of a {}.']))
