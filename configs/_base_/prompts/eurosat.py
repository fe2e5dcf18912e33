prompt_source = dict(templates=['a centered satellite photo of {}.'])
