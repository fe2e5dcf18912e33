backbone = dict(type='OpenCLIP', name='ViT-B-16-SigLIP2', pretrained='webli')
