custom_imports = dict(imports=['adaprompt_plugin'])
default_scope = 'mmpretrain'
runner_type = 'StreamRunner'

test_cfg = dict()
test_evaluator = []  # AdaptationHook scores the run. Metrics put here are computed as well.
randomness = dict(seed=0)
env_cfg = dict(mp_cfg=dict(mp_start_method='fork'))

default_hooks = dict(
    adaptation=dict(type='AdaptationHook'),
    visualization=dict(type='VisualizationHook', enable=False, resize=256),
    # mmengine's defaults for these serve training.
    timer=None,
    logger=None,
    checkpoint=None,
    param_scheduler=None,
    sampler_seed=None,
)
visualizer = dict(type='UniversalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
