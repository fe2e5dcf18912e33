# Every method on OpenAI's ViT-B/32, from stored features where it can. Run: adaprompt sweep rivals
seeds = [0, 1, 2]

on_features = {
    'Zero-shot': 'zeroshot',
    'AdaPrompt': 'adaprompt',
    'AdaPrompt (released code)': 'adaprompt_released',
    'TDA': 'tda',
    'OGA': 'oga',
    'DOTA': 'dota',
    'ADAPT': 'adapt',
    'ECALP': 'ecalp',
    'TransCLIP': 'transclip',
    'StatA': 'stata',
    'MOON': 'moon',
    'AdaPrompt+': 'adaprompt_plus',
    'Auto': 'auto',
}
on_pixels = {
    'Tent': 'tent',
    'SAR': 'sar',
    'BATCLIP': 'batclip',
    'Mint': 'mint',
    'CLIPTTA': 'cliptta',
    'AutoTower': 'auto_tower',
}
on_views = {'ZERO': 'zero', 'TPT': 'tpt', 'TPT-Continual': 'tpt_continual'}

runs = {
    name: dict(config=f'{config}_cifar10c', backbone='ViT-B-32-quickgelu', limit=limit)
    for group, limit in [(on_features, 2000), (on_pixels, 2000), (on_views, 250)]
    for name, config in group.items()
}
streams = ['reset', 'class_sorted', 'few_classes', 'continual']
# Each is a folder of class folders, as data/eurosat/forest/1.jpg.
real_sets = ['eurosat', 'dtd', 'caltech101', 'sketch']
common = dict(
    methods=runs,
    baseline=runs['Zero-shot'],
    show=['paper', 'gain', 'summary', 'calibration'],
)

parts = dict(
    cifar10=dict(common, title='CIFAR-10-C', conditions=[dict(protocol=name) for name in streams]),
    cifar100=dict(
        common,
        title='CIFAR-100-C',
        conditions=[dict(dataset='cifar100c', protocol=name) for name in streams],
    ),
    real=dict(
        common,
        title='Real sets',
        conditions=[
            dict(dataset='class_folders', data_root=f'data/{folder}', protocol=name)
            for name in streams[:3]
            for folder in real_sets
        ],
    ),
    cost=dict(
        title='Cost, without stored features',
        methods={name: dict(run, store_features=False) for name, run in runs.items()},
        baseline=runs['Zero-shot'],
        conditions=[dict(corruptions=['fog'])],
        show=['cost', 'tradeoff'],
    ),
)
