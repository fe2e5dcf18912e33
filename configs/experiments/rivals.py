# Every method on OpenAI's ViT-B/32, from cached features where it can. Run: adaprompt sweep rivals
seeds = [0, 1, 2]

on_features = {
    'Zero-shot': 'zeroshot',
    'AdaPrompt': 'adaprompt',
    'AdaPrompt (as written)': 'adaprompt_paper',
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
    'Unrestrained': 'auto_unrestrained',
}
on_pixels = {
    'Tent': 'tent',
    'SAR': 'sar',
    'BATCLIP': 'batclip',
    'Mint': 'mint',
    'CLIPTTA': 'cliptta',
    'Panda': 'panda',
    'Ramen': 'ramen',
    'AutoTower': 'auto_tower',
}
on_views = {'ZERO': 'zero', 'TPT': 'tpt', 'TPT-Continual': 'tpt_continual'}

runs = {
    name: dict(config=f'{config}_cifar10c', backbone='ViT-B-32-quickgelu', limit=2000)
    for name, config in (on_features | on_pixels | on_views).items()
}
cheap = {name: runs[name] for name in on_features}
# These get fewer images and corruptions, and two of the cheap ones stand beside them.
limits = dict.fromkeys(['AdaPrompt', 'Auto', 'Unrestrained', *on_pixels], 1000) | dict(CLIPTTA=128)
limits |= dict.fromkeys(on_views, 64)
costly = {name: dict(runs[name], limit=limit) for name, limit in limits.items()}
two = dict(corruptions=['shot_noise', 'snow'])  # AutoTower was designed on others.

# Each is a folder of class folders, as data/eurosat/forest/1.jpg.
# Its number is that of the classes in a stream of few: three tenths of all.
real_sets = dict(eurosat=3, dtd=14, caltech101=30, sketch=2)
real = [dict(dataset='class_folders', data_root=f'data/{folder}') for folder in real_sets]
cifar100 = dict(dataset='cifar100c')
in_order, continual = dict(protocol='class_sorted'), dict(protocol='continual')
mixed, open_set = dict(protocol='mixed'), dict(protocol='open_set')
few = {
    count: dict(protocol='few_classes', overrides={'protocol.classes': count})
    for count in (2, 3, 14, 30)
}
real_streams = [
    folder | stream
    for folder, count in zip(real, real_sets.values(), strict=True)
    for stream in (in_order, few[count])
]

tables = dict(
    cifar10=('CIFAR-10-C', cheap, [{}]),
    cifar100=('CIFAR-100-C', cheap, [cifar100]),
    real=('Real sets', cheap, real),
    cifar10_streams=(
        'Other streams of CIFAR-10-C',
        cheap,
        [in_order, few[3], continual, mixed, open_set],
    ),
    cifar100_streams=(
        'Other streams of CIFAR-100-C',
        cheap,
        [cifar100 | stream for stream in (in_order, few[30], continual, mixed, open_set)],
    ),
    real_streams=('Other streams of the real sets', cheap, real_streams),
    costly=('The costly methods on CIFAR-10-C', costly, [two]),
    costly_others=(
        'The costly methods on other streams',
        costly,
        [two | in_order, two | cifar100, real[0]],
    ),
)
parts = {
    name: dict(
        title=title,
        methods=methods,
        conditions=conditions,
        baseline=runs['Zero-shot'],
        show=['paper', 'gain', 'summary', 'calibration'],
    )
    for name, (title, methods, conditions) in tables.items()
}
parts['cost'] = dict(
    title='Cost, without cached features',
    methods={name: dict(run, store_features=False) for name, run in (cheap | costly).items()},
    baseline=runs['Zero-shot'],
    conditions=[dict(corruptions=['fog'])],
    show=['cost', 'tradeoff'],
)
