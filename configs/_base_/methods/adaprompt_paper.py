# The paper's text, read literally: the tuned prompts give the pseudo-labels.
_base_ = 'adaprompt.py'

model = dict(labels_from='tuned')
