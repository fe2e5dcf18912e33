# What each part of AdaPrompt+ is worth. Run it with: adaprompt sweep plus_ablation
seeds = [0]

zeroshot = dict(config='zeroshot_cifar10c')
plus = dict(config='adaprompt_plus_cifar10c')
whole = {'Zero-shot': zeroshot, 'AdaPrompt+': plus}
ablated = {
    **whole,
    'No class prior': dict(plus, overrides={'model.class_prior': 'none'}),
    'Classes taken as balanced': dict(plus, overrides={'model.class_prior': 'balanced'}),
    'No discriminant': dict(plus, overrides={'model.discriminant': 0}),
    'No prompt tuning': dict(plus, overrides={'model.tune': False}),
    'AdaPrompt': dict(config='adaprompt_cifar10c'),
}
# These two change next to no label on a shuffled stream, so the triples go without them.
finishing = {
    'No calibration': dict(plus, overrides={'model.calibrate': False}),
    'No local prior': dict(plus, overrides={'model.local_prior': False}),
}
triples = [
    ['cat', 'horse', 'ship'],
    ['airplane', 'automobile', 'dog'],
    ['automobile', 'bird', 'frog'],
    ['bird', 'deer', 'truck'],
    ['cat', 'deer', 'dog'],
]
tables = dict(baseline=zeroshot, show=['gain', 'summary', 'calibration'])

parts = dict(
    all_classes=dict(
        tables,
        title='Each part left out',
        methods=ablated | finishing,
        conditions=[
            dict(dataset='cifar10c'),
            dict(dataset='cifar10c', protocol='class_sorted'),
            dict(dataset='cifar100c'),
        ],
    ),
    three_classes=dict(
        tables,
        title='Each part left out, with three classes present',
        methods=ablated,
        conditions=[dict(overrides={'protocol.classes': triple}) for triple in triples],
    ),
    other_streams=dict(
        tables,
        title='Short streams, single images and a single class',
        methods=whole,
        conditions=[
            dict(dataset='cifar10c', limit=500),
            dict(dataset='cifar100c', limit=500),
            dict(dataset='cifar10c', protocol='batch_size_1'),
            *(dict(overrides={'protocol.classes': name}) for name in ('bird', 'cat', 'ship')),
        ],
    ),
)
