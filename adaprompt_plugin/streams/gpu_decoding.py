"""Decoding and resizing JPEGs on a GPU, for `--gpu-decode`."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from more_itertools import constrained_batches, map_reduce
from PIL import Image
from torch import Tensor

from ..images.decoding import read_image
from ..utils.errors import UserError, first_line
from ..utils.notices import warn_once
from .jpegs import plain_jpeg

REVISION = 1  # A part of the cache key. Raise it whenever some file gets other pixels.
PIXELS_AT_ONCE = 2**25  # Each takes about 25 bytes of the GPU while it is resized.
MOST_REDUCTION = 64  # CUDA's antialiasing refuses a filter that outgrows its shared memory.
MOST_ASPECT = 16  # The ordinary reader decides what to do with a thinner strip.
TOLERANCE = 3  # The mean difference from Pillow's pixels that a decoder may have, out of 255.
RESIZES, CROPS = ('Resize', 'ResizeKeepRatio'), ('CenterCrop', 'CenterCropOrPad')
# The axes to flip for each EXIF orientation. From 5 on, they are swapped first.
FLIPS = {2: [-1], 3: [-2, -1], 4: [-2], 6: [-1], 7: [-2, -1], 8: [-2]}


class Geometry(NamedTuple):
    """Images that share this are resized together. Sizes are (width, height), once upright."""

    size: tuple[int, int]
    orientation: int
    resized: tuple[int, int]


class Encoded(NamedTuple):
    data: bytes
    geometry: Geometry


@dataclass
class EncodedBatch:
    """The files are one tensor, which a worker passes on through shared memory."""

    data: Tensor
    lengths: list[int]
    geometries: list[Geometry]

    @classmethod
    def of(cls, files: Sequence[Encoded]) -> Self:
        joined = bytearray().join(file.data for file in files)
        lengths, geometries = [len(f.data) for f in files], [f.geometry for f in files]
        return cls(torch.frombuffer(joined, dtype=torch.uint8), lengths, geometries)


def for_gpu(data: bytes, fit: Any) -> Encoded | None:
    """The file as `GpuDecoder` takes it, or None if it needs the ordinary reader."""
    if not (jpeg := plain_jpeg(data)) or max(jpeg.size) > MOST_ASPECT * min(jpeg.size):
        return None
    resized = _resized(jpeg.size, fit.transforms[0])
    # Decoders spread subsampled colours differently, which would show in an enlarged image.
    pairs = zip(jpeg.size, resized, strict=True)
    if all(new <= old <= MOST_REDUCTION * new for old, new in pairs):
        return Encoded(jpeg.data, Geometry(jpeg.size, jpeg.orientation, resized))
    return None


@lru_cache(maxsize=4096)
def _resized(size: tuple[int, int], resize: Any) -> tuple[int, int]:
    """We ask the backbone's own transform, so that we round the size as it does."""
    return resize(Image.new('1', size)).size


class GpuDecoder:
    """Does the work of `fit`, a backbone's resizing and cropping, for files from `for_gpu`."""

    key = ('nvJPEG', torchvision.__version__, REVISION)

    def __init__(self, fit: Any, device: torch.device) -> None:
        steps: Sequence[Any] = getattr(fit, 'transforms', ())
        names = [type(step).__name__ for step in steps]
        if not names or names[0] not in RESIZES or set(names[1:]) - {*CROPS, 'MaybeConvertMode'}:
            raise UserError('This backbone resizes in a way of its own. Leave out --gpu-decode.')
        self.fit, self.device, self.mode = fit, device, steps[0].interpolation.value
        self.crops = [step for step in steps if type(step).__name__ in CROPS]
        # On a stream of its own, and ahead of the tower's work, decoding need not wait for that.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._require_agreement()

    def __call__(self, batch: EncodedBatch) -> Tensor:
        """uint8 pixels (images, 3, height, width), ready for use on the current stream."""
        files = list(zip(batch.data.split(batch.lengths), batch.geometries, strict=True))
        with torch.cuda.stream(self.stream):
            pixels = torch.stack([image for part in _parts(files) for image in self._fitted(part)])
        user = torch.cuda.current_stream(self.device)
        user.wait_stream(self.stream)
        pixels.record_stream(user)
        return pixels

    def _fitted(self, files: Sequence[tuple[Tensor, Geometry]]) -> list[Tensor]:
        images = self._decoded([data for data, _ in files])
        for geometry, places in map_reduce(range(len(files)), lambda n: files[n][1]).items():
            fitted = self._fit(torch.stack([images[place] for place in places]), geometry)
            for place, image in zip(places, fitted, strict=True):
                images[place] = image
        return images

    def _fit(self, images: Tensor, geometry: Geometry) -> Tensor:
        if geometry.orientation > 4:
            images = images.mT
        if axes := FLIPS.get(geometry.orientation):
            images = images.flip(axes)
        images, (width, height) = images.float(), geometry.resized
        # Like Pillow, we resize the rows and then the columns, and round to bytes after each.
        for size in ((images.shape[-2], width), (height, width)):
            images = F.interpolate(images, size, mode=self.mode, antialias=True)
            images = images.round_().clamp_(0, 255)
        for crop in self.crops:
            images = crop(images)
        return images.to(torch.uint8)

    def _decoded(self, files: list[Tensor]) -> list[Tensor]:
        try:
            return self._nvjpeg(files)
        except RuntimeError as error:  # One file that nvJPEG refuses fails the whole list.
            problem = first_line(error)
        torch.cuda.synchronize(self.device)  # It may still be writing the other images.
        if len(files) > 1:
            return [image for file in files for image in self._decoded([file])]
        warn_once('nvjpeg', f'The CPU decodes a JPEG that the GPU has refused ({problem}).')
        return [_as_tensor(read_image(files[0].numpy().tobytes())).to(self.device)]

    def _nvjpeg(self, files: list[Tensor]) -> list[Tensor]:
        # nvJPEG writes its output at once, without waiting for the stream whose memory it is
        # given. Kernels that are still queued there may not have read that memory yet. See
        # https://github.com/pytorch/vision/pull/9606. The call returns once all is decoded.
        self.stream.synchronize()
        return torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, self.device)

    def _require_agreement(self) -> None:
        """Refuse a GPU that has no JPEG decoder, or whose decoder gives other pictures."""
        files = list(_probes())
        try:
            with torch.cuda.stream(self.stream):
                tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
                images = [image.cpu() for image in self._nvjpeg(tensors)]
        except (RuntimeError, AttributeError) as error:
            problem = f'torchvision cannot decode JPEGs on this GPU ({first_line(error)})'
            raise UserError(f'{problem}. Leave out --gpu-decode.') from error
        for data, image in zip(files, images, strict=True):
            if (image.float() - _as_tensor(read_image(data))).abs().mean() > TOLERANCE:
                raise UserError('This GPU decodes JPEGs unlike the CPU. Leave out --gpu-decode.')


def _parts(files: list[tuple[Tensor, Geometry]]) -> Iterator[Sequence[tuple[Tensor, Geometry]]]:
    """Divide the files so that each part has a bounded number of pixels."""
    return constrained_batches(
        files, PIXELS_AT_ONCE, get_len=lambda file: file[1].size[0] * file[1].size[1], strict=False
    )


def _as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).movedim(-1, 0)


def _probes() -> Iterator[bytes]:
    """A smooth picture in each of the forms that `plain_jpeg` accepts."""
    colours = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    picture = Image.fromarray(colours).resize((323, 241))
    for mode, subsampling in (('L', 0), ('RGB', 0), ('RGB', 1), ('RGB', 2)):
        picture.convert(mode).save(file := io.BytesIO(), 'JPEG', subsampling=subsampling)
        jpeg = plain_jpeg(file.getvalue())
        assert jpeg
        yield jpeg.data
