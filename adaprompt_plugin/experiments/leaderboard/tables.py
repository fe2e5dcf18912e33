"""The leaderboard's tables: which methods run on which streams."""

from collections.abc import Collection

from ...datasets.corruptions import BENCHMARK
from .data import PHOTOS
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
BEST_PROMPT = {'prompts.templates': ['a noisy picture of a {}.']}
VARIANTS = {
    'neither': Variant('One prompt', 'adaprompt', dict(BEST_PROMPT, tune=False)),
    'ensemble_only': Variant('Three prompts', 'adaprompt', dict(tune=False)),
    'tuning_only': Variant('One prompt, tuned', 'adaprompt', BEST_PROMPT),
    'written_labels': Variant(
        "As written, `labels_from='reset'`", 'adaprompt_paper', dict(labels_from='reset')
    ),
    'plus_fixed': Variant(
        '`ConfidenceBuffer`', 'adaprompt_plus', {'buffer.type': 'ConfidenceBuffer'}
    ),
    'plus_growing': Variant('`GrowingBuffer`', 'adaprompt_plus', {'buffer.type': 'GrowingBuffer'}),
    'plus_no_discriminant': Variant('No discriminant', 'adaprompt_plus', dict(discriminant=0)),
    'plus_no_tuning': Variant('No prompt tuning', 'adaprompt_plus', dict(tune=False)),
}
TITLES = ON_FEATURES | ON_PIXELS | COSTLIEST | {name: v.title for name, v in VARIANTS.items()}
PROTOCOLS = {
    'Shuffled': 'reset',
    'Sorted': 'class_sorted',
    'Few classes': 'few_classes',
    'Continual': 'continual',
    'Mixed': 'mixed',
    'Open set': 'open_set',
}
SHORT = {10: 192, 100: 128}  # The number of images from each corruption, where all methods run.
REAL = 256  # And from each real set.


def cifar(
    classes: int, limit: int, protocol: str = 'reset', domains: tuple[str, ...] = ALL
) -> Stream:
    few = round(0.3 * classes) if protocol == 'few_classes' else None
    return Stream(f'cifar{classes}/2000', limit, protocol, 5, domains, few)


def real(name: str, protocol: str = 'reset', limit: int = REAL) -> Stream:
    few = FEW[name] if protocol == 'few_classes' else None
    return Stream(f'real/{name}', limit, protocol, classes=few)


def by_protocol(title: str, streams: dict[str, list[Stream]]) -> Table:
    columns = {heading: Column(own) for heading, own in streams.items()}
    if 'Open set' in streams:
        columns['AUROC'] = Column(streams['Open set'], 'auroc')
    columns['Worst'] = Column([stream for own in streams.values() for stream in own], 'worst')
    columns['ECE'] = Column(streams['Shuffled'], 'calibration_error')
    columns['ms'] = Column(streams['Shuffled'], 'ms')
    return Table(title, list(ON_FEATURES), columns, ('tda', 'Few classes'), 0.5, SEEDS, 'gain')


def by_domain(stream: Stream, marked: Collection[str] = ()) -> dict[str, Column]:
    return {heading(d, marked): Column([stream], domains=(d,)) for d in stream.domains}


def by_set(limit: int) -> dict[str, Column]:
    return {f'`{n}`' + ' †' * (n in DESIGN_SETS): Column([real(n, limit=limit)]) for n in FEW}


def heading(domain: str, marked: Collection[str]) -> str:
    words = domain.replace('_', ' ').capitalize().replace('Jpeg compression', 'JPEG')
    return words + ' †' * (domain in marked)


def photographs(name: str) -> Table:
    stream = Stream(
        f'photos/{name}', PHOTOS, domains=tuple(d.__name__ for d in DAMAGES), int8=False
    )
    four = tuple(domain for domain in stream.domains if domain != 'motion_blur')
    columns = by_domain(stream, marked=('fog', 'jpeg_compression'))
    columns['Mean without motion'] = Column([stream], domains=four)
    methods = 'zeroshot', 'auto', 'auto_tower'
    return Table(f'`{name}`', methods, columns, ('auto_tower', 'Defocus blur'), 3)


TOWER = 'zeroshot', 'auto', 'auto_tower'
paper_row = Stream('cifar10/10000', 10_000, severity=3, domains=ALL)
two_long = paper_row._replace(domains=('shot_noise', 'pixelate'))
long_streams = {f'CIFAR-{n}-C': Column([cifar(n, 2000)]) for n in (10, 100)}
designed_on, held_out = (cifar(10, 256, domains=own) for own in (DESIGN, HELD_OUT))
two_corruptions, mixed = cifar(10, 400, domains=('shot_noise', 'snow')), cifar(100, 100, 'mixed')
five = cifar(10, 2000, domains=DESIGN)
few_images = cifar(10, 6, 'mixed')

TABLES = dict(
    paper=Table(
        'Severity 3',
        ['zeroshot', 'adaprompt'],
        by_domain(paper_row) | dict(Mean=Column([paper_row])),
        ('adaprompt', 'Fog'),
        1,
        SEEDS,
        sideways=True,
        decimals=2,
    ),
    forms=Table(
        'Severity 5',
        ['zeroshot', 'adaprompt_paper', 'adaprompt'],
        long_streams,
        ('zeroshot', 'CIFAR-10-C'),
        0.3,
        decimals=2,
    ),
    **{
        f'cifar{n}': by_protocol(
            f'CIFAR-{n}-C', {name: [cifar(n, SHORT[n], own)] for name, own in PROTOCOLS.items()}
        )
        for n in (10, 100)
    },
    real=by_protocol(
        'The eleven', {name: [real(n, PROTOCOLS[name]) for n in FEW] for name in [*PROTOCOLS][:3]}
    ),
    sets=Table(
        'Shuffled',
        [*ON_FEATURES],
        by_set(REAL),
        ('tda', '`neu_steel`'),
        1,
        SEEDS,
        'gain',
        deviations=False,
    ),
    pixels=Table(
        'Method',
        ['zeroshot', 'auto', *ON_PIXELS],
        {
            'CIFAR-10-C, shuffled': Column([two_corruptions]),
            'ms there': Column([two_corruptions], 'ms'),
            'CIFAR-100-C, mixed': Column([mixed]),
            'ms': Column([mixed], 'ms'),
        },
        ('panda', 'CIFAR-10-C, shuffled'),
        1.5,
        style='interval',
    ),
    costliest=Table(
        'Method',
        # Tent, SAR and BATCLIP would predict so few images before their first update.
        ['zeroshot', 'auto', 'mint', 'panda', 'ramen', 'auto_tower', *COSTLIEST],
        {
            'CIFAR-10-C, mixed': Column([few_images]),
            'ECE': Column([few_images], 'calibration_error'),
            'ms': Column([few_images], 'ms'),
        },
        ('ramen', 'CIFAR-10-C, mixed'),
        4,
        style='interval',
    ),
    tower=Table(
        'CIFAR-10-C',
        TOWER,
        {
            **by_domain(designed_on, DESIGN),
            **by_domain(held_out),
            'The ten without †': Column([held_out]),
            'All 15': Column([designed_on, held_out]),
        },
        ('auto_tower', 'Contrast'),
        3,
        sideways=True,
    ),
    caltech=photographs('caltech101'),
    pacs=photographs('pacs/photo'),
    clean=Table('Set', TOWER, by_set(192), ('auto_tower', '`intel_scenes`'), 3, sideways=True),
    adaprompt_parts=Table(
        'CIFAR-10-C',
        ['neither', 'ensemble_only', 'tuning_only', 'adaprompt'],
        by_domain(five) | dict(Mean=Column([five])),
        ('tuning_only', 'Fog'),
        1,
    ),
    form_options=Table(
        'Severity 3',
        ['adaprompt_paper', 'written_labels', 'adaprompt'],
        by_domain(two_long),
        ('adaprompt', 'Shot noise'),
        1.5,
    ),
    plus_forms=Table(
        'AdaPrompt+ with',
        ['plus_fixed', 'plus_growing'],
        by_domain(five) | dict(Mean=Column([five])),
        ('plus_fixed', 'Fog'),
        1,
    ),
    plus_parts=Table(
        'CIFAR-10-C',
        ['zeroshot', 'adaprompt', 'adaprompt_plus', 'plus_no_discriminant', 'plus_no_tuning'],
        {name: Column([cifar(10, SHORT[10], PROTOCOLS[name])]) for name in [*PROTOCOLS][:3]},
        ('plus_no_tuning', 'Few classes'),
        0.5,
        SEEDS,
        'gain',
    ),
)
