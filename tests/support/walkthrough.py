"""Follows docs/extending/tutorial.md, with stand-ins for the weights and the data.

.ci/packaging runs this in an empty folder, with the `adaprompt` of an installed wheel on the PATH.
"""

import re
import shlex
import subprocess
from pathlib import Path
from runpy import run_path

from small import REPOSITORY, write_cifar_c, write_fitted_clip

PAGE = (REPOSITORY / 'docs/extending/tutorial.md').read_text()
FILES = dict(re.findall(r'`(\w+\.\w+)`:\n\n```\w+\n(.*?)```', PAGE, re.DOTALL))
(COMMANDS,) = re.findall(r'```bash\n(.*?)```', PAGE, re.DOTALL)


def shell(script, model):
    """In `script`, `adaprompt` gets the stand-ins as further flags."""
    flags = shlex.join(['--backbone', model, '--corruptions', 'fog', 'snow', '--batch-size', '8'])
    small = f'adaprompt() {{ command adaprompt "$@" {flags}; }}'
    command = ['bash', '-ec', f'{small}\n{script}']
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def main():
    for name, text in FILES.items():
        Path(name).write_text(text)
    experiment = run_path('my_experiment.py')
    assert len(FILES['my_methods.py'].splitlines()) <= 30 and len(experiment['methods']) == 6
    model = write_fitted_clip(Path('model').absolute())
    write_cifar_c(Path('data/CIFAR-10-C'), ['fog', 'snow', *experiment['validation']], rows=24)

    assert 'Overfull' not in shell(COMMANDS, model)
    page = subprocess.check_output(['pdftotext', '-layout', 'paper.pdf', '-'], text=True)
    print(page)
    assert re.search(r'Method +Fog +Snow +Mean\n', page) and 'best of 6' in ' '.join(page.split())
    for name in experiment['methods']:
        assert re.search(rf'^ *{re.escape(name)}.* \d+\.\d\d', page, re.MULTILINE), name

    Path('my_methods.py').write_text(FILES['my_methods.py'].replace('logits +', 'logits -'))
    plan = shell('PYTHONPATH=. adaprompt sweep my_experiment.py --limit 1000 --dry-run', model)
    # For each of three seeds, its six candidates on four domains and its choice on two.
    assert int(plan.split()[-2]) == 3 * (6 * 4 + 2), plan


if __name__ == '__main__':
    main()
