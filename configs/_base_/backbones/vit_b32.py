backbone = dict(type='OpenCLIP', name='ViT-B-32-quickgelu', pretrained='openai')
