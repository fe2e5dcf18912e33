"""Whether a browser shows an image file as we read it, and a copy for when it does not."""

from pathlib import Path

from PIL import Image
from PIL.ExifTags import Base as Tag

from ...images.decoding import pillow_settings
from ...utils.files import replacing

JPEG_SUFFIXES = ('.jpg', '.jpeg')
SUFFIXES = dict(JPEG=JPEG_SUFFIXES, MPO=JPEG_SUFFIXES, PNG=('.png',), WEBP=('.webp',))
SRGB_GAMMA = 0.45455
MOST_PNG_PIXELS = 2_000_000  # A larger PNG takes seconds to write, and many megabytes.
LONGEST_SIDE = 8192  # Browsers fail to draw much larger pictures on a canvas.


def is_viewable(path: str) -> bool:
    try:
        path.encode()  # A server cannot find a file whose name is not text.
        with pillow_settings(), Image.open(path) as image:
            if Path(path).suffix.lower() not in SUFFIXES.get(image.format or '', ()):
                return False
            if max(image.size) > LONGEST_SIDE or image.mode not in ('1', 'L', 'P', 'RGB'):
                return False
            return _is_plain_jpeg(image) if image.format in ('JPEG', 'MPO') else _is_plain(image)
    except Exception:  # We read damaged files that a browser gives up on.
        return False


def write_copy(picture: Image.Image, stem: Path) -> Path:
    """Save `picture` under `stem` and a suffix."""
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    lossless = picture.width * picture.height <= MOST_PNG_PIXELS
    with replacing(path := stem.with_suffix('.png' if lossless else '.jpg')) as file:
        if lossless:
            picture.save(file, 'PNG', compress_level=3, exif=b'')
        else:
            picture.save(file, 'JPEG', quality=95, subsampling=0, exif=b'')
    return path


def _is_plain_jpeg(image: Image.Image) -> bool:
    """Browsers turn a JPEG by its EXIF data. Pillow also turns it by its XMP data."""
    exif = Image.Exif()
    exif.load(image.info.get('exif', b''))
    image.draft(None, (1, 1))
    image.load()
    return exif.get(Tag.Orientation, 1) == image.getexif().get(Tag.Orientation, 1)


def _is_plain(image: Image.Image) -> bool:
    """Browsers play animations, apply a gamma, and differ on orientation outside JPEGs."""
    sixteen_bits = any(';16' in str(tile[3]) for tile in getattr(image, 'tile', ()))
    image.load()
    return not (
        sixteen_bits
        or image.has_transparency_data
        or getattr(image, 'is_animated', False)
        or abs(image.info.get('gamma', SRGB_GAMMA) - SRGB_GAMMA) > 0.001
        or image.getexif().get(Tag.Orientation, 1) != 1
    )
