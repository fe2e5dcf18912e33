"""What a user of the release does. `write.py` records the outcomes, and the tests repeat them.

All of it runs in a folder with the release's `configs/`, the examples of its docs, and in `stored/`
the files that it wrote.
"""

import csv
import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from mmpretrain.registry import MODELS
from PIL import Image
from safetensors import safe_open

from adaprompt_cli import main
from adaprompt_plugin import AdaPromptInferencer

TOLERANCE = 1e-3  # Of a probability. Processors round differently, and tuning magnifies that.
BOTH = '--corruptions fog snow --batch-size 16'
FOG = '--corruptions fog --batch-size 16'
FEW = '--corruptions fog --limit 4'
SMALL_BUFFER = '--cfg-options model.buffer.capacity=8 model.buffer.threshold=0.3'
METHODS = ('adaprompt', 'adaprompt_plus', 'adaprompt_released', 'cliptta', 'tda', 'tent', 'tpt')
METHODS += ('tpt_continual', 'zero', 'zeroshot')
PROTOCOLS = ('batch_size_1', 'class_sorted', 'continual', 'few_classes', 'gradual')
PROTOCOLS += ('mixed', 'reset')
ADAPROMPT, PLUS, ZEROSHOT = (
    f'configs/{name}_cifar10c.py' for name in ('adaprompt', 'adaprompt_plus', 'zeroshot')
)

# The arguments of `adaprompt test`. These runs learn, so their state is taken up again as well.
LEARNING = {
    'adaprompt': f'{ADAPROMPT} {BOTH} --cfg-options model.buffer.threshold=0.4',
    'adaprompt_released': f'configs/adaprompt_released_cifar10c.py {BOTH}',
    'adaprompt_plus': f'{PLUS} {BOTH}',
    # Its local prior counts only where classes come in runs.
    'plus_sorted': f'{PLUS} {BOTH} --protocol continual class_sorted',
    'tda': f'configs/tda_cifar10c.py {FOG} --limit 48',
    'tent': f'configs/tent_cifar10c.py {FOG} --limit 48',
    'cliptta': f'configs/cliptta_cifar10c.py {FOG} --limit 32 --cfg-options model.steps=2',
    'tpt_continual': f'configs/tpt_continual_cifar10c.py {FEW}',
    'docs_method': f'my_config.py {FOG}',
    'own_buffer': f'{ADAPROMPT} {FOG} --cfg-options '
    'model.buffer._delete_=True model.buffer.type=Reservoir model.buffer.capacity=8',
    'own_method': f'{ZEROSHOT} {FOG} --limit 20 --cfg-options model.type=EveryMember',
    'own_tower_method': f'{ZEROSHOT} {FOG} --limit 48 --cfg-options model.type=LastNorm',
    'plus_subclass': f'{ADAPROMPT} {FOG} --cfg-options model.type=CoolingPlus',
}
RUNS = {
    **LEARNING,
    'adaprompt_defaults': f'{ADAPROMPT} --corruptions snow',
    'zeroshot': f'{ZEROSHOT} {BOTH}',
    'tpt': f'configs/tpt_cifar10c.py {FEW}',
    'zero': f'configs/zero_cifar10c.py {FEW}',
    **{
        name: f'{ADAPROMPT} {BOTH} --limit 20 {SMALL_BUFFER} '
        f'--protocol configs/_base_/protocols/{name}.py'
        for name in PROTOCOLS
    },
    # Adam's first step follows each gradient's sign. With seed 0, rounding decides one of them.
    'dirichlet': f'{ADAPROMPT} {BOTH} --limit 20 --seed 1 {SMALL_BUFFER} '
    '--protocol configs/_base_/protocols/dirichlet.py',
    'plus_options': f'{PLUS} {FOG} --cfg-options model.class_prior=none model.discriminant=2.0 '
    'model.calibrate=False model.local_prior=False model.memory=32 model.interval=16 '
    'model.tune=False test_dataloader.sampler.shuffle=False',
    'docs_buffer': f'my_config.py {FOG} {SMALL_BUFFER} model.type=AdaPrompt',
    'docs_dataset': f'my_data.py --batch-size 8 {SMALL_BUFFER}',
    'adaprompt_subclass': f'{ADAPROMPT} {FOG} {SMALL_BUFFER} model.type=TwoSteps',
    'own_transform': f'own_transform.py {SMALL_BUFFER}',
    'own_dataset': 'own_dataset.py',
}
OWN_CONFIGS = {
    'own_transform.py': """_base_ = 'my_data.py'
pipeline = [dict(type='LoadImageFromFile'), dict(type='LessRed'), dict(type='PackInputs')]
test_dataloader = dict(dataset=dict(pipeline=pipeline))
""",
    'own_dataset.py': f"""_base_ = '{ZEROSHOT}'
dataset = dict(_delete_=True, type='FilesAndArrays', pipeline=[dict(type='LessRed')])
test_dataloader = dict(dataset=dataset)
""",
    'every_method.py': f"""seeds = [0]
methods = { {name: dict(config=f'configs/{name}_cifar10c.py') for name in METHODS} }
conditions = [dict(limit=2)]
show = ['summary']
""",
}

# After how many batches each was stopped: one domain is done, and the next half done.
STOPPED = dict(adaprompt=14, adaprompt_plus=13, plus_sorted=13)
SWEEPS = {
    'docs': 'my_experiment.py --seeds 0 1 --corruptions fog snow --limit 32 --batch-size 16',
    'every_method': 'every_method.py --corruptions fog',
}
PREDICT = f'predict photos --method adaprompt --batch-size 8 {SMALL_BUFFER}'
PREDICT_OUTPUTS = (
    '--class-folders --top-k 2 --out {0}/out.jsonl --report {0}/report.json '
    '--save-state {0}/adapted.pth --export {0}/classifier.safetensors'
)


def command(line, status=0):
    assert main(shlex.split(line)) == status, line


def assert_holds(now, then, place=''):
    """`now` has all of `then`, and may have further keys."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key in then:
            assert_holds(now[key], then[key], f'{place}/{key}')
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f'{place}/{index}')
    elif isinstance(then, float):
        assert now == pytest.approx(then, abs=TOLERANCE), place
    else:
        assert now == then, place


def images_played():
    return sum(map(int, Path('batches.txt').read_text().split()))


def noting_batches(**options):
    """Flags that add `NoteBatches`."""
    hook = dict(type='NoteBatches', **options)
    return '--cfg-options' + ''.join(f' default_hooks.notes.{k}={v}' for k, v in hook.items())


def read_run(folder):
    """All of a run's results that do not depend on the machine."""
    record = json.loads(Path(folder, 'results.json').read_text())
    scores = ('accuracy', 'accuracy_before', 'mean_class_accuracy', 'images', 'updates')
    columns = np.load(Path(folder, 'predictions.npz'))
    return dict(
        {key: record[key] for key in (*scores, 'worst_domain', 'worst_domain_accuracy')},
        calibration_error=record['calibration_error'] / 100,
        domains={
            name: {key: domain[key] for key in (*scores, 'running_accuracy')}
            for name, domain in record['domains'].items()
        },
        predictions={name: columns[name].tolist() for name in columns if name != 'format'},
    )


def read_tables(folder):
    return {
        path.name: list(csv.reader(path.read_text('utf-8').splitlines()))
        for path in sorted(Path(folder).glob('*.csv'))
    }


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_export(path):
    """Its metadata, and its probabilities for some made-up features, by the docs' formula."""
    with safe_open(path, 'np') as file:
        text, weight, bias = map(file.get_tensor, ['text', 'weight', 'bias'])
        metadata = file.metadata()
    features = np.random.RandomState(0).randint(-9, 10, (32, 8)) / 100
    prompts = np.exp(text @ features)
    scores = (prompts / prompts.sum(1, keepdims=True)).mean(0)
    scores = scores * np.exp(weight @ features + bias[:, None])
    described = {key: json.loads(metadata[key]) for key in ('classes', 'backbone', 'format')}
    return dict(described, method=metadata['method'], scores=(scores / scores.sum(0)).tolist())


def go_on_from(name):
    """The same run, but from the state that it ended in."""
    config, flags = RUNS[name].split(' ', 1)
    command(f'test {config} stored/runs/{name}/adapted.pth --work-dir again {flags}')
    return read_run('again')['predictions']


def scores_of(results):
    return [dict(result, pred_scores=result['pred_scores'].tolist()) for result in results]


def inferencer_example():
    # The changelog's step for a program that relied on the default method.
    example = Path('examples/predict_1.py')
    example.write_text(example.read_text().replace('Inferencer(', "Inferencer('adaprompt', "))
    names = runpy.run_path(str(example))
    # Its last image is whichever the file system lists first, so all are predicted here.
    return scores_of([*names['results'], *names['inferencer']('photos', adapt=False)])


def with_one_photo():
    """The example takes whichever photo the file system lists first."""
    photo = Path('photos/dog/09.png').read_bytes()
    Path('photos').unlink()
    Path('photos').mkdir()
    Path('photos/09.png').write_bytes(photo)


def export_example():
    with_one_photo()
    shutil.copy('stored/predict/classifier.safetensors', '.')
    names = runpy.run_path('examples/predict_2.py')
    return dict(classes=names['classes'], probabilities=names['probabilities'].tolist())


def step_example():
    return runpy.run_path('examples/methods_1.py')['probabilities'].tolist()


def inferencer_with_every_argument():
    inferencer = AdaPromptInferencer(
        'tda', 'openai', 'cpu', ['cat', 'dog'], backbone='ViT-B-16', templates=['a {}.'], amp=False
    )
    images = [Image.open(path) for path in sorted(Path('photos').glob('*/*.png'))[4::4]]
    arrays = [np.array(image) for image in images]
    samples = inferencer(images, True, 2)
    return dict(
        samples=[sample.pred_score.tolist() for sample in samples],
        bgr=scores_of(inferencer(arrays, adapt=False)),
        rgb=scores_of(inferencer(arrays, channel_order='rgb')),
    )


def built_method_with_stored_state():
    model = MODELS.build(Config.fromfile(PLUS).model)
    saved = json.loads(Path('stored/runs/adaprompt_plus/results.json').read_text())
    model.set_classes(saved['settings']['classes'])
    model.load_state('stored/runs/adaprompt_plus/adapted.pth')
    inferencer = AdaPromptInferencer(model)
    return [scores_of(inferencer('photos/dog', adapt=adapt)) for adapt in (False, True)]


def predict_from_stored_state():
    command(f'{PREDICT} --load-state stored/predict/adapted.pth --second-pass --out again.jsonl')
    return read_lines('again.jsonl')


def export_of_stored_state():
    command(f'export {PLUS} stored/runs/adaprompt_plus/adapted.pth --out plus.safetensors')
    return read_export('plus.safetensors')


def report_of_stored_runs_with_a_new_seed():
    """Old and new runs of the same settings share a cell."""
    shutil.copytree('stored/runs/zeroshot', 'some/zeroshot')
    for name in ('adaprompt', 'adaprompt_plus'):
        shutil.copytree(f'stored/runs/{name}', f'some/{name}')
        command(f'test {RUNS[name]} --seed 1 --work-dir some/{name}_1')
    command('report some')
    tables = read_tables('some/report')
    return {name: tables[f'runs-{name}.csv'] for name in ('summary', 'domains')}


PROGRAMS = {
    function.__name__: function
    for function in (
        inferencer_example,
        export_example,
        step_example,
        inferencer_with_every_argument,
        built_method_with_stored_state,
        predict_from_stored_state,
        export_of_stored_state,
        report_of_stored_runs_with_a_new_seed,
    )
}
