"""An image with its prediction written under it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ...images.catalog import Catalog
from ...images.sources import Source
from ...utils.files import PathLike, replacing, require_writable
from ...utils.image_names import file_name
from ...utils.log import warn
from ...utils.privacy import allowed_bits

SIDE, MARGIN, TEXT_SIZE, LINE_HEIGHT, SCORE_WIDTH = 384, 8, 18, 26, 62
MOST_LINES = 5
STEM_LENGTH = 48  # At four bytes a character, the name still fits any file system.


class Gallery:
    """A folder of pictures. Each has a number, since images in two folders may share a name."""

    def __init__(self, folder: PathLike, classes: Sequence[str]) -> None:
        self.folder, self.classes = Path(folder), classes
        with suppress(OSError):  # The check below says why.
            self.folder.mkdir(allowed_bits(self.folder.resolve()), parents=True)
        require_writable(self.folder / 'picture.png')

    def draw(
        self, number: int, source: Source, catalog: Catalog, ranking: Sequence[tuple[int, float]]
    ) -> None:
        image = ImageOps.contain(catalog.read(source), (SIDE, SIDE))
        lines = ranking[:MOST_LINES]
        height = image.height + len(lines) * LINE_HEIGHT + 2 * MARGIN
        picture = Image.new('RGB', (SIDE, height), 'white')
        picture.paste(image, ((SIDE - image.width) // 2, 0))
        pen = ImageDraw.Draw(picture)
        for rank, (label, confidence) in enumerate(lines):
            baseline = image.height + MARGIN + rank * LINE_HEIGHT + TEXT_SIZE
            colour = 'dimgray' if rank else 'black'
            name, font = _caption(self.classes[label], label)
            pen.text((SCORE_WIDTH, baseline), f'{confidence:.0%}', colour, _font(), anchor='rs')
            pen.text((SCORE_WIDTH + MARGIN, baseline), name, colour, font, anchor='ls')

        name = file_name(os.fspath(source)) if isinstance(source, str | os.PathLike) else 'image'
        stem = Path(name).stem[:STEM_LENGTH]
        with replacing(self.folder / f'{number:06d}_{stem}.png') as file:
            picture.save(file, 'PNG', compress_level=1)


@cache
def _caption(name: str, label: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """As much of the name as there is room for, and a font that has its letters."""
    path = next((path for path in _font_files() if set(name) <= _letters(path)), None)
    if path is None:
        warn(f'No installed font can write {name!r}, so pictures call it "class {label + 1}".')
        return f'class {label + 1}', _font()
    font, shown = _font(path), name
    while font.getlength(shown) > SIDE - SCORE_WIDTH - 2 * MARGIN:
        name = name[:-1]
        shown = f'{name}...'
    return shown, font


@cache
def _font(path: str | None = None) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path or _font_files()[0], TEXT_SIZE)


@cache
def _font_files() -> list[str]:
    from matplotlib.font_manager import findSystemFonts  # Its first import indexes every font.

    bundled = Path(matplotlib.get_data_path(), 'fonts/ttf/DejaVuSans.ttf')
    # A shorter name is the plainer face of its family.
    return [str(bundled), *sorted(findSystemFonts(), key=lambda path: (len(path), path))]


@cache
def _letters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # Such as a font of bitmaps, which has fixed sizes.
        ImageFont.truetype(path, TEXT_SIZE)
        return frozenset(map(chr, FT2Font(path).get_charmap()))
    return frozenset()
