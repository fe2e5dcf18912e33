"""What a user of the second release does, in a folder like that of `uses.py`."""

from pathlib import Path

from released.uses import BOTH, FOG, command, read_run

ON_FEATURES = ('adaprompt', 'adaprompt_plus', 'auto', 'tda', 'oga', 'dota', 'adapt', 'ecalp')
ON_PIXELS = ('auto_tower', 'mint', 'sar', 'batclip')
AT_ONCE = ('transclip', 'stata', 'moon')
RUNS = {
    **{name: f'{name}_cifar10c {FOG} --limit 48' for name in (*ON_FEATURES, *ON_PIXELS)},
    'auto': f'auto_cifar10c {BOTH}',
}
STOPPED = dict(auto=13)
SWEEPS = dict(
    every_method='second_methods.py --corruptions fog',
    grid='second_grid.py --corruptions fog --limit 16 --batch-size 8',
)
METHODS = {name: dict(config=f'{name}_cifar10c') for name in (*RUNS, *AT_ONCE)}
OWN_CONFIGS = {
    'second_methods.py': f"""seeds = [0]
methods = {METHODS}
methods['fast'] = dict(config='auto_cifar10c', fast=True)
methods['timed'] = dict(config='zeroshot_cifar10c', store_features=False)
methods['prompts'] = dict(config='zeroshot_cifar10c', prompts='openai80')
conditions = [dict(limit=2)]
show = ['summary']
""",
    'second_grid.py': """seeds = [0, 1]
validation = ['snow']
baseline = dict(config='zeroshot_cifar10c')
methods = {
    'Ours': dict(config='my_config.py', grid={'model.buffer.capacity': [8, 16]}),
    'TDA': dict(config='tda_cifar10c', grid={'model.alpha': [1.0, 4.0]}),
}
show = ['summary', 'gain']
""",
}
# Twice the photos, so that a review has a random sample of some size.
LABEL = 'predict album --method auto --backbone ViT-B-16 --cfg-options model.broad_templates=False'
CLASSES = '--classes cat dog'


def write_album():
    from PIL import Image

    from released.world import pictures

    Path('album').mkdir()
    for number, array in enumerate(pictures([3, 5] * 30, seed=5)):
        Image.fromarray(array).save(f'album/{number:02d}.bmp')  # Its bytes need no codec.


def unrestrained(text):
    """The changelog's step for keeping the `auto` of that release."""
    return text.replace('auto_cifar10c', 'auto_unrestrained_cifar10c')


def go_on_from(name):
    config, flags = unrestrained(RUNS[name]).split(' ', 1)
    command(f'test {config} second/runs/{name}/adapted.pth --work-dir again {flags}')
    return read_run('again')['predictions']
