# Every method under every protocol. Run it with: adaprompt sweep leaderboard
seeds = [0]

zeroshot = dict(config='zeroshot_cifar10c')
frozen = {
    'Zero-shot': zeroshot,
    'AdaPrompt': dict(config='adaprompt_cifar10c'),
    'AdaPrompt (released code)': dict(config='adaprompt_released_cifar10c'),
    'AdaPrompt+': dict(config='adaprompt_plus_cifar10c'),
    'TDA': dict(config='tda_cifar10c'),
}
# These encode an image many times, or differentiate the image tower, so they get fewer images.
costly = {
    'Tent': dict(config='tent_cifar10c', limit=2000),
    'CLIPTTA': dict(config='cliptta_cifar10c', limit=1000),
    'ZERO': dict(config='zero_cifar10c', limit=250),
    'TPT': dict(config='tpt_cifar10c', limit=250),
    'TPT-Continual': dict(config='tpt_continual_cifar10c', limit=250),
}
whole = ['reset', 'continual', 'mixed', 'class_sorted', 'dirichlet', 'few_classes', 'open_set']
protocols = [
    *(dict(protocol=name) for name in whole),
    dict(protocol='gradual', limit=500),  # At each of its nine steps.
    dict(protocol='batch_size_1', limit=1000),
]

parts = dict(
    protocols=dict(
        title='Methods by protocols',
        methods={**frozen, **costly},
        baseline=zeroshot,
        conditions=protocols,
        show=['gain', 'summary', 'calibration', 'class_accuracy', 'worst_domain', 'auroc'],
    ),
    cost=dict(
        title='Cost and calibration, without the feature cache',
        methods={name: dict(run, store_features=False) for name, run in (frozen | costly).items()},
        baseline=zeroshot,
        show=['cost', 'tradeoff', 'reliability'],
    ),
)
