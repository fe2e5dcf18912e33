# CuPL's format: {class name: [whole sentences]}.
prompt_source = dict(descriptions='data/descriptions.json')
