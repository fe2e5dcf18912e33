"""Generated folder data sets in the published layouts. Each writer returns the set's own folder."""

import json

import numpy as np
from PIL import Image
from small import pictures

from adaprompt_plugin.datasets.wordnet import wnids


def write_class_folders(folder, names, per_class=1, seed=0, suffix='.JPEG'):
    """One folder for each name, whose pictures have the colour of its place in `names`."""
    labels = np.repeat(np.arange(len(names)), per_class)
    for number, (label, picture) in enumerate(zip(labels, pictures(labels, seed), strict=True)):
        path = folder / names[label] / f'image_{number % per_class}{suffix}'
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    return folder


def write_corruption_folders(folder, names, corruptions, severities, per_class):
    for number, corruption in enumerate(corruptions):
        for severity in severities:
            seed = 5 * number + severity
            write_class_folders(folder / corruption / str(severity), names, per_class, seed)
    return folder


def write_tiny_imagenet_c(root, corruptions=('fog',), severities=(3,), classes=200, per_class=1):
    """With images of the first `classes` classes only, as are the next three."""
    names = wnids('tiny')[:classes]
    folder = root / 'Tiny-ImageNet-C'
    return write_corruption_folders(folder, names, corruptions, severities, per_class)


def write_imagenet_c(root, corruptions=('fog',), severities=(5,), classes=1000, per_class=1):
    names = wnids()[:classes]
    return write_corruption_folders(root / 'ImageNet-C', names, corruptions, severities, per_class)


def write_imagenet_r(root, classes=200, per_class=1):
    return _write_with_readme(root / 'imagenet-r', wnids('imagenet_r')[:classes], per_class)


def write_imagenet_a(root, classes=200, per_class=1):
    return _write_with_readme(root / 'imagenet-a', wnids('imagenet_a')[:classes], per_class)


def _write_with_readme(folder, names, per_class):
    write_class_folders(folder, names, per_class, suffix='.jpg')
    (folder / 'README.txt').write_text('\n'.join(names))
    return folder


def write_imagenet_v2(root, indices=(0, 1, 2, 10), per_class=1):
    folder = root / 'imagenetv2-matched-frequency-format-val'
    return write_class_folders(folder, list(map(str, indices)), per_class, suffix='.jpeg')


def write_imagenet_sketch(root, classes=1000, per_class=1):
    return write_class_folders(root / 'sketch', wnids()[:classes], per_class)


def write_coop(root, split_file, image_folder, classes=('sea_lion', 'cat', 'Sea or Lake')):
    """Two test images of each class but the last, which only the training part names."""
    write_class_folders(root / image_folder, classes, 3, suffix='.jpg')
    rows = [[[f'{name}/image_{i}.jpg', label, name] for label, name in enumerate(classes)]
            for i in range(3)]  # fmt: skip
    split = dict(train=rows[0][::-1], val=[], test=rows[1][:-1] + rows[2][:-1])
    (root / split_file).write_text(json.dumps(split))
    return (root / split_file).parent


def write_aircraft(root, variants=('707-320', 'Cessna 172', 'F/A-18'), labels=(2, 1, 0, 1)):
    folder = root / 'fgvc_aircraft'
    (folder / 'images').mkdir(parents=True)
    for number, picture in enumerate(pictures(list(labels))):
        Image.fromarray(picture).save(folder / f'images/{number:07d}.jpg')
    rows = [f'{number:07d} {variants[label]}\n' for number, label in enumerate(labels)]
    (folder / 'images_variant_test.txt').write_text(''.join(rows))
    (folder / 'variants.txt').write_text('\n'.join(variants) + '\n')
    return folder
