"""The forms in which a caller may give an image, and the checks on arrays and tensors."""

import os

import numpy as np
import torch
from PIL import Image

from ..utils.errors import UserError
from ..utils.image_names import split_frame, split_member

MAX_PIXELS = 250_000_000
Source = str | os.PathLike[str] | bytes | np.ndarray | Image.Image


def as_rgb_source(image: object, channel_order: str) -> Source:
    """Check an image from a caller, and put an array's channels into RGB order."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, torch.Tensor):
        image, channel_order = _tensor_as_array(image), 'rgb'
    if not isinstance(image, np.ndarray):
        kinds = "a path, a file's bytes, a PIL image, a tensor or an array"
        raise UserError(f'An image is {kinds}, not {type(image).__name__}.')
    check_array(image)
    return image if channel_order == 'rgb' else swap_red_and_blue(image)


def clip_of(source: Source) -> str | None:
    """The video that this image is a frame of, if any. Only the name is looked at."""
    frame = split_frame(source) if isinstance(source, str) else None
    return frame[0] if frame else None


def container_of(name: str) -> str | None:
    """The archive or else the video that holds this image. Only the name is looked at."""
    member = split_member(name, is_file=lambda archive: True)
    return member[0] if member else clip_of(name)


def check_array(array: np.ndarray) -> None:
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4))
    if array.dtype not in (np.uint8, np.uint16) or not shaped or not array.size:
        raise UserError(
            f'An image array is uint8 or uint16, (height, width) or (height, width, 3 or 4), '
            f'not {array.dtype} {array.shape}.'
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UserError(f'An array of {array.shape} is past the limit of {MAX_PIXELS:,} pixels.')


def swap_red_and_blue(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2:
        return array
    return array[..., [2, 1, 0, 3]] if array.shape[-1] == 4 else array[..., ::-1]


def _tensor_as_array(tensor: torch.Tensor) -> np.ndarray:
    """Convert a (channels, height, width) tensor, as torchvision makes them."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and ((tensor >= 0) & (tensor <= 1)).all():
        tensor = (255 * tensor.float()).round().byte()
    if tensor.dtype != torch.uint8 or tensor.ndim != 3 or len(tensor) not in (1, 3, 4):
        raise UserError(
            'An image tensor is RGB (3, height, width), as uint8 or as floats from 0 to 1 that are '
            f'not normalised. This one is {tensor.dtype} {tuple(tensor.shape)}.'
        )
    return tensor.permute(1, 2, 0).numpy()
