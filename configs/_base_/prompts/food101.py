prompt_source = dict(templates=['a photo of {}, a type of food.'])
