backbone = dict(type='OpenCLIP', name='RN50-quickgelu', pretrained='openai')
