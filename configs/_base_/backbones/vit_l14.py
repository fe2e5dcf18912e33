backbone = dict(type='OpenCLIP', name='ViT-L-14-quickgelu', pretrained='openai')
