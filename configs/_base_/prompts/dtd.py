prompt_source = dict(templates=['{} texture.'])
