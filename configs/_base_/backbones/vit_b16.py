backbone = dict(type='OpenCLIP', name='ViT-B-16-quickgelu', pretrained='openai')
