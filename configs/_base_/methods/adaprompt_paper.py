# The paper's text, read literally: the buffer does not grow.
_base_ = 'adaprompt.py'

model = dict(buffer=dict(type='ConfidenceBuffer'))
