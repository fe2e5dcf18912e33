"""`predict --fast` on large JPEGs, against the script that a user would write instead."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...backbones.loading.weights import Weights
from ...utils.errors import UserError
from .workload import names_of

SIZE, QUALITY = (4000, 3000), 92
DIFFERENT = 8  # Only this many files are distinct. The others are links to them.
# The script is handed its tokens, since open_clip cannot load SigLIP's tokenizer offline or through
# a mirror of the hub. That saves it a second or two.
SCRIPT = """
import json, pathlib, sys, open_clip, torch
from PIL import Image

folder, name, weights, tokens, *classes = sys.argv[1:]
model, _, preprocess = open_clip.create_model_and_transforms(name, weights or None)
with torch.no_grad():
    text = model.eval().encode_text(torch.tensor(json.loads(tokens)), normalize=True)
    for path in sorted(pathlib.Path(folder).glob('*.jpg')):
        image = model.encode_image(preprocess(Image.open(path))[None])
        print(path, classes[(image @ text.T).argmax()])
"""


def write_photos(folder: Path, count: int) -> None:
    """Write JPEGs of blotches and sensor noise, which are as large as a phone's photos."""
    rng = np.random.default_rng(0)
    for index in range(count):
        if index >= DIFFERENT:
            (folder / f'{index}.jpg').hardlink_to(folder / f'{index % DIFFERENT}.jpg')
            continue
        layers = (rng.integers(0, 256, (3 * n, 4 * n, 3), np.uint8) for n in (1, 6, 40))
        scene = sum(np.asarray(Image.fromarray(layer).resize(SIZE)) // 3 for layer in layers)
        noisy = scene + 4 * rng.standard_normal((*SIZE[::-1], 1), np.float32)
        photo = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        photo.save(folder / f'{index}.jpg', quality=QUALITY)


def time_commands(backbone: Mapping[str, Any], count: int, rounds: int) -> np.ndarray:
    """Seconds (rounds, 2) of the script and of our command, each from its start to its exit."""
    name, weights, classes = backbone['name'], backbone['pretrained'], names_of(10)
    tokens = Weights.find(name, weights).tokenizer()([f'a photo of a {c}.' for c in classes])
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, 'photos')).mkdir()
        write_photos(folder, count)
        script = ['-c', SCRIPT, folder, name, weights or '', json.dumps(tokens.tolist()), *classes]
        ours = ['-m', 'adaprompt_cli', 'predict', folder, '--classes', *classes, '--fast']
        ours += ['--method', 'auto', '--no-store', '--out', Path(scratch, 'out.csv')]
        ours += ['--backbone', name, '--pretrained', weights or 'none']

        def seconds(command: list[Any]) -> float:
            started, environment = time.perf_counter(), dict(os.environ, ADAPROMPT_CACHE=scratch)
            ended = subprocess.run(
                [sys.executable, *command], capture_output=True, text=True, env=environment
            )
            if ended.returncode:
                who = 'The plain script' if command is script else 'predict'
                reason = ended.stderr.strip().rpartition('\n')[2] or f'status {ended.returncode}'
                raise UserError(f'{who} failed on the photos ({reason}). Try another --backbone.')
            return time.perf_counter() - started

        return np.array([[seconds(script), seconds(ours)] for _ in range(rounds)])
