prompt_source = dict(templates=['a photo of a {}.'])
