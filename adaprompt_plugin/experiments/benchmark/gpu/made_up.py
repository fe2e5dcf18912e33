"""A small model and made-up images, so that the report needs no download. Tests use them too."""

import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag
from safetensors.torch import save_file

DIM = 32
VISION = dict(image_size=32, patch_size=8, width=32, head_width=16, layers=2)
TEXT = dict(context_length=77, vocab_size=49408, width=32, heads=2, layers=2)
# With these, AdaPrompt's buffer fills within a batch or two of the small model.
EAGER = ['--cfg-options', 'model.buffer.capacity=8', 'model.buffer.threshold=0.2']
COMMON_SIZES = [(500, 375), (500, 333), (375, 500)]  # Those that ImageNet has most.


def write_clip(folder: Path, seed: int = 0, **model_cfg: Any) -> str:
    """Save an open_clip model with seeded weights, and return its `local-dir:` name."""
    cfg = dict(dict(embed_dim=DIM, vision_cfg=VISION, text_cfg=TEXT), **model_cfg)
    cfg = {key: value for key, value in cfg.items() if value is not None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / 'open_clip_config.json').write_text(json.dumps(dict(model_cfg=cfg)))
    name = f'local-dir:{folder}'
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        weights = open_clip.create_model(name, load_weights=False).state_dict()
    save_file(weights, folder / 'open_clip_model.safetensors')
    return name


def pictures(labels: Any, seed: int = 0) -> np.ndarray:
    """A colour for each class, under noise."""
    colours = np.random.default_rng(0).integers(0, 256, (1000, 1, 1, 3))[labels]
    noise = np.random.default_rng(seed).normal(0, 40, (len(labels), 32, 32, 3))
    return (colours + noise).clip(0, 255).astype(np.uint8)


def write_cifar_c(
    folder: Path,
    corruptions: Sequence[str] = ('fog', 'snow', 'contrast'),
    rows: int = 40,
    classes: int = 10,
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.tile(np.random.default_rng(0).permutation(rows) % classes, 5).astype(np.uint8)
    np.save(folder / 'labels.npy', labels)
    for seed, name in enumerate(corruptions):
        np.save(folder / f'{name}.npy', pictures(labels, seed))
    return folder


def scene(width: int, height: int, seed: int = 0) -> Image.Image:
    """Blotches of colour under sensor noise, which compress about as well as a photo."""
    rng = np.random.default_rng(seed)
    blotches = rng.integers(0, 256, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(blotches).resize((width, height)))
    noisy = smooth + 6 * rng.standard_normal((height, width, 1), np.float32)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_jpegs(folder: Path, count: int) -> None:
    """Write different JPEGs. A quarter of them have a size that few others share."""
    folder.mkdir(parents=True)
    whole = scene(side := 2000, side)

    def write(number: int) -> None:
        rng = np.random.default_rng(number)
        width, height = [*COMMON_SIZES, rng.integers(300, 600, 2).tolist()][number % 4]
        left, top = rng.integers(side - 600, size=2).tolist()
        whole.crop((left, top, left + width, top + height)).save(
            folder / f'{number:06}.jpg', quality=85
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def jpeg(image: Image.Image, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), 'JPEG', **options)
    return file.getvalue()


def jpegs_for_gpu(width: int, height: int) -> dict[str, bytes]:
    """A file of each kind that `--gpu-decode` leaves to the GPU."""
    image, exif = scene(width, height), Image.Exif()
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes()
    files = {f'subsampling_{kind}': jpeg(image, subsampling=kind) for kind in range(3)}
    for orientation in range(1, 9):
        exif[Tag.Orientation] = orientation
        files[f'orientation_{orientation}'] = jpeg(image, exif=exif)
    return files | dict(
        grey=jpeg(image.convert('L')),
        tall=jpeg(scene(height + 1, 2 * width + 1, seed=1)),
        srgb=jpeg(image, icc_profile=srgb),
        restarts=jpeg(image, restart_marker_rows=1, optimize=True),
        trailer=jpeg(image) + b'\xff\xd8 such as the video of a motion photo',
    )


def jpegs_for_cpu(width: int, height: int) -> dict[str, bytes]:
    """Files that a GPU would decode differently, or not at all. The last two are unreadable."""
    whole = jpeg(image := scene(width, height, seed=2))
    return dict(
        cmyk=jpeg(image.convert('CMYK')),
        rgb=jpeg(image, keep_rgb=True),
        progressive=jpeg(image, progressive=True),
        tiny=jpeg(image.resize((9, 7))),
        no_end=whole[:-2],
        cut=whole[: len(whole) * 2 // 3],
        empty=b'',
    )


def write_files(folder: Path, files: dict[str, bytes]) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / f'{name}.jpg').write_bytes(data)
    return sorted(str(folder / f'{name}.jpg') for name in files)
