"""The leaderboard's tables: which methods run on which streams."""

from ...datasets.corruptions import BENCHMARK
from .layout import Column, Stream, Table, Variant
from .photo_damage import DAMAGES

SEEDS = 0, 1, 2
ALL = tuple(BENCHMARK)
# Our methods were designed with these corruptions and real sets in view.
DESIGN = 'gaussian_noise', 'impulse_noise', 'motion_blur', 'fog', 'jpeg_compression'
DESIGN_SETS = 'eurosat', 'dtd_72px', 'caltech101', 'pacs/sketch'
HELD_OUT = tuple(name for name in ALL if name not in DESIGN)
# The number of classes in a stream of few: three tenths of all, and at least two.
FEW = {
    **{'eurosat': 3, 'dtd_72px': 14, 'caltech101': 30, 'pacs/sketch': 2, 'brain_mri': 2},
    **{'elpv_solar': 2, 'food101': 30, 'gtsrb': 13, 'intel_scenes': 2, 'neu_steel': 2},
    'office_webcam_dslr': 3,
}

ON_FEATURES = {
    'zeroshot': 'Zero-shot',
    'adaprompt': 'AdaPrompt',
    'adaprompt_paper': 'AdaPrompt, as written',
    'adaprompt_released': 'AdaPrompt, released code',
    'tda': 'TDA',
    'oga': 'OGA',
    'dota': 'DOTA',
    'adapt': 'ADAPT',
    'ecalp': 'ECALP',
    'transclip': 'TransCLIP',
    'stata': 'StatA',
    'moon': 'MOON',
    'adaprompt_plus': 'AdaPrompt+, ours',
    'auto': 'Auto, ours',
    'auto_unrestrained': 'Unrestrained, ours',
}
ON_PIXELS = {
    'tent': 'Tent',
    'sar': 'SAR',
    'batclip': 'BATCLIP',
    'mint': 'Mint',
    'panda': 'Panda',
    'ramen': 'Ramen',
    'auto_tower': 'AutoTower, ours',
}
COSTLIEST = {'cliptta': 'CLIPTTA', 'zero': 'ZERO', 'tpt': 'TPT', 'tpt_continual': 'TPT-Continual'}
VARIANTS = {
    'plus_from_reset': Variant('adaprompt_plus', dict(labels_from='reset')),
    'plus_from_tuned': Variant('adaprompt_plus', dict(labels_from='tuned')),
}
TITLES = ON_FEATURES | ON_PIXELS | COSTLIEST


def cifar(classes: int, limit: int, protocol: str = 'reset', domains: tuple = ALL) -> Stream:
    few = round(0.3 * classes) if protocol == 'few_classes' else None
    return Stream(f'cifar{classes}/2000', limit, protocol, 5, domains, few)


def real(name: str, protocol: str = 'reset') -> Stream:
    return Stream(f'real/{name}', 500, protocol, classes=FEW[name] * (protocol == 'few_classes'))


def on_features(title: str, streams: dict[str, list[Stream]], sample: str) -> Table:
    columns = {heading: Column(own) for heading, own in streams.items()}
    if 'Open set' in streams:
        columns['AUROC'] = Column(streams['Open set'], 'auroc')
    columns['Worst'] = Column([s for own in streams.values() for s in own], 'worst')
    columns['ECE'] = Column(streams['Shuffled'], 'calibration_error')
    columns['ms'] = Column(streams['Shuffled'], 'ms')
    return Table(title, list(ON_FEATURES), columns, ('tda', sample), 0.5, SEEDS, 'gain')


PROTOCOLS = {
    'Shuffled': 'reset',
    'Sorted': 'class_sorted',
    'Few classes': 'few_classes',
    'Continual': 'continual',
    'Mixed': 'mixed',
    'Open set': 'open_set',
}
PAPER_ROW = Stream('cifar10/10000', 10_000, severity=3, domains=ALL)

TABLES = {
    f'cifar{classes}': on_features(
        f'CIFAR-{classes}-C',
        {heading: [cifar(classes, 256, protocol)] for heading, protocol in PROTOCOLS.items()},
        'Shuffled',
    )
    for classes in (10, 100)
}
TABLES['real'] = on_features(
    'The eleven',
    {heading: [real(name, PROTOCOLS[heading]) for name in FEW] for heading in [*PROTOCOLS][:3]},
    'Few classes',
)
