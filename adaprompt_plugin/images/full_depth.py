"""Decoding the files whose pixel values Pillow truncates, or cannot represent at all."""

from typing import IO, Any

import cv2
import numpy as np
import tifffile

from .sources import swap_red_and_blue

GREY_AND_RGB = (0, 1), (1, 1), (2, 3), (2, 4)  # Photometric interpretation and channel count.
FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # By TIFF orientation.


def full_depth_values(file: IO[bytes]) -> np.ndarray:
    """All the bits of each channel, in RGB order. A TIFF is turned upright."""
    # OpenCV goes first, because tifffile needs the large imagecodecs package even for LZW.
    for decode in (_with_opencv, _with_tifffile):
        file.seek(0)
        if (values := decode(file)) is not None:
            return values
    raise OSError('it is damaged, or stores its pixels in a rare form. Save it as a PNG')


def _with_opencv(file: IO[bytes]) -> np.ndarray | None:
    log: Any = getattr(cv2.utils, 'logging', cv2)  # OpenCV 4.10 has the function at its top level.
    log_level = log.setLogLevel(0)  # Level 0 is silent.
    try:
        values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    finally:
        log.setLogLevel(log_level)
    return None if values is None else swap_red_and_blue(values)


def _with_tifffile(file: IO[bytes]) -> np.ndarray | None:
    """OpenCV 4 cannot read unsigned 32-bit values, so tifffile reads those."""
    try:
        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            layout = page.photometric, page.samplesperpixel
            if page.dtype != np.uint32 or layout not in GREY_AND_RGB:
                return None
            values, orientation = page.asarray(), page.tags.valueof('Orientation', 1)
    except Exception:  # Each kind of damage has its own error.
        return None
    values = np.moveaxis(values, 0, -1) if page.axes == 'SYX' else values
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return np.flip(values, FLIPPED_AXES.get(orientation, ()))
