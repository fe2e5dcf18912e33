"""Every command and example of the README and docs, with stand-ins for the weights and data.

test_cluster_page.py, test_extending.py and test_sharing.py run their own pages.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from containers import counting_frames, members_of, write_tar, write_video
from photos import write_photos
from small import REPOSITORY, write_cifar_c
from trees import write_imagenet_r, write_tiny_imagenet_c

from adaprompt_plugin.predict.review.loop import ReviewLoop

PAGES = [REPOSITORY / 'README.md', *sorted(REPOSITORY.glob('docs/**/*.md'))]
BLOCK = re.compile(r'(?:`(\w+\.py)`:\n\n)?```(bash|python)\n(.*?)```', re.DOTALL)
RUN_BY_CI = {'make demo': 'run', 'make test': 'run', 'pip install .': 'packaging'}


def name_of(page):
    return page.relative_to(REPOSITORY).as_posix().removeprefix('docs/')


RUN_HERE = [
    page
    for page in PAGES
    if not name_of(page).startswith(('experiments/cluster', 'extending/', 'label/large'))
    and BLOCK.search(page.read_text('utf-8'))
]


@pytest.fixture
def checkout(adaprompt, fitted_clip, monkeypatch):
    """A folder like a user's, whose shipped configs name a small model and never download."""
    configs = shutil.copytree(REPOSITORY / 'configs', Path('configs').absolute())
    for base in configs.glob('_base_/backbones/*.py'):
        base.write_text(f"backbone = dict(type='OpenCLIP', name={fitted_clip!r}, pretrained=None)")
    spec = importlib.util.spec_from_file_location(
        'adaprompt_plugin.configs', configs / '__init__.py'
    )
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    monkeypatch.setattr('adaprompt_plugin.datasets.download._download', None)
    # A review gets its answers as it closes, and serves no page. test_live_page.py drives that.
    close = ReviewLoop.close

    def answer_and_close(review):
        review.answer({path: Path(path).parent.name for path in review.ask(4)})
        close(review)

    monkeypatch.setattr(ReviewLoop, 'close', answer_and_close)
    monkeypatch.setattr('waitress.server.BaseWSGIServer.run', lambda server: None)

    data = Path('data')
    write_cifar_c(data / 'CIFAR-10-C', ['fog'])
    write_cifar_c(data / 'CIFAR-100-C', ['fog'], classes=100)
    write_tiny_imagenet_c(data)
    write_imagenet_r(data)
    for real_set in ('eurosat', 'dtd', 'caltech101', 'sketch'):
        write_photos(data / real_set, 32, [f'thing {number}' for number in range(32)])
    photos = write_photos('photos', classes=['cat', 'dog'])
    write_photos('new_photos', 4)
    write_tar('shards/000.tar', members_of(photos, 'photos'))
    write_video('clips/cat.mp4', counting_frames(20))
    Path('classes.txt').write_text('cat\ndog\n')
    rows = ''.join(f'{path},{Path(path).parent.name}\n' for path in photos)
    for table in ('labels.csv', 'export.csv'):  # test_label_studio.py reads real exports.
        Path(table).write_text(f'path,label\n{rows}')


def cut_down(command, arguments, backbone):
    """The flags that put stand-ins in the place of what a command names."""
    flags = ['--backbone', backbone] if '--backbone' in arguments or command == 'benchmark' else []
    if command == 'benchmark':
        return [*flags, '--only', 'classes', '--classes', 10, '--rounds', 1, '--batches', 1]
    if command == 'review':
        return [*flags, '--no-browser', '--port', 0]
    if command not in ('test', 'sweep'):
        return flags
    flags += ['--limit', 2]
    if command == 'sweep' or not re.search(r'imagenet_[^c]', ' '.join(arguments)):
        flags += ['--corruptions', 'noise' if 'demo' in arguments[0] else 'fog']
    if command == 'sweep':
        flags += ['--seeds', 0]
        # test_paper.py runs the first two whole.
        if arguments[0] in ('paper', 'leaderboard', 'rivals') and '--methods' not in arguments:
            flags += ['--methods', 'AdaPrompt', 'a noisy picture of a'][
                : 2 + ('figure1' in arguments)
            ]
    return flags


def run_line(line, adaprompt, backbone):
    words = shlex.split(line, comments=True)
    if (plain := ' '.join(words)) in RUN_BY_CI:
        step = plain if words[0] == 'make' else 'pip" install'
        assert step in (REPOSITORY / '.ci' / RUN_BY_CI[plain]).read_text()
        return
    if tool := re.fullmatch(r'(?:\.venv/bin/)?python tools/(\w+)\.py', ' '.join(words[:2])):
        assert (REPOSITORY / words[1]).is_file()
        words = ['adaprompt', tool[1], *words[2:]]
    program, command, *arguments = words
    assert program == 'adaprompt', f'No stand-in for: {line}'
    outcome = adaprompt(command, *arguments, *cut_down(command, arguments, backbone))
    assert outcome.status == 0, f'{line}\n{outcome.err}'


@pytest.mark.slow
@pytest.mark.parametrize('page', RUN_HERE, ids=name_of)
def test_the_page_runs_from_top_to_bottom(page, checkout, adaprompt, fitted_clip):
    for file_name, language, code in BLOCK.findall(page.read_text('utf-8')):
        if file_name:
            Path(file_name).write_text(code)
        elif language == 'python':
            exec(code, {})
        elif 'configs/demo.py' in code:  # It needs no stand-ins, so a shell can have it as it is.
            path = f'{Path(sys.executable).parent}:{os.environ["PATH"]}'
            subprocess.run(['bash', '-ec', code], check=True, env=dict(os.environ, PATH=path))
        else:
            for line in filter(str.strip, code.replace('\\\n', ' ').splitlines()):
                run_line(line, adaprompt, fitted_clip)


@pytest.mark.parametrize('page', [*PAGES, REPOSITORY / 'CHANGELOG.md'], ids=name_of)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(
        r'\]\((?!https?:)([^)#]*)(#([^)]+))?\)', page.read_text('utf-8')
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', path.read_text('utf-8'), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w -]', '', h).lower().replace(' ', '-') for h in headings]


@pytest.mark.parametrize(
    ('words', 'status', 'answer'),
    [
        ('predict --help', 0, '--classes NAME'),
        ('--version', 0, 'adaprompt 0.'),
        ('test demo --fats', 2, 'unrecognized arguments: --fats'),
        ('predict photos --out x.csv --top-k many', 2, "invalid int value: 'many'"),
    ],
)
def test_help_and_mistaken_flags_do_not_load_torch(words, status, answer):
    """Loading it takes seconds."""
    command = [sys.executable, '-X', 'importtime', '-m', 'adaprompt_cli', *words.split()]
    helped = subprocess.run(command, capture_output=True, text=True)
    assert helped.returncode == status and answer in helped.stdout + helped.stderr
    assert 'adaprompt_cli' in helped.stderr
    assert not re.search(r'torch|mmengine|numpy', helped.stderr)
