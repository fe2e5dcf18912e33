# AdaPrompt+ on a second model, the demo's. Run it with: adaprompt sweep plus_demo
seeds = [0, 1, 2]

plus = {'model.type': 'AdaPromptPlus'}
baseline = dict(config='demo', overrides={'model.tune': False})
methods = {
    'Untuned prompts': baseline,
    'AdaPrompt': dict(config='demo'),
    'AdaPrompt+': dict(config='demo', overrides=plus),
    'No prompt tuning': dict(config='demo', overrides=plus | {'model.tune': False}),
}
conditions = [dict(protocol=name) for name in ('reset', 'class_sorted', 'few_classes')]
show = ['gain', 'summary', 'calibration']
