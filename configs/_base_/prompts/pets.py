prompt_source = dict(templates=['a photo of a {}, a type of pet.'])
