"""Reading the tensors of a training checkpoint without unpickling its objects.

`torch.load(weights_only=True)` refuses a whole file for one object, and CoOp's checkpoints hold a
scheduler with its optimizer. Here every name in the pickle, torch's own too, becomes an empty
record: nothing is imported or called. A tensor is then read from the bytes that its record names.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

DTYPES = dict(
    HalfStorage=torch.float16,
    BFloat16Storage=torch.bfloat16,
    FloatStorage=torch.float32,
    DoubleStorage=torch.float64,
)


class Record(dict[Any, Any]):
    """A stand-in for any pickled object. It keeps the arguments, and a dict's items."""

    arguments: tuple[Any, ...]
    __hash__ = object.__hash__  # type: ignore[assignment]  # An optimizer's keys are tensors.

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def _ignore(self, *_: Any, **__: Any) -> None: ...

    __init__ = __setstate__ = append = extend = _ignore


class _RecordReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (Record,), {})

    def persistent_load(self, storage: Any) -> Any:
        return storage


class InertCheckpoint:
    """`contents` is what `torch.save` was given, with a `Record` for each tensor or object."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            self.folder = archive.namelist()[0].partition('/')[0]
            with archive.open(f'{self.folder}/data.pkl') as file:
                self.contents = _RecordReader(file).load()

    def tensor(self, record: Record) -> Tensor:
        if type(record).__name__ == '_rebuild_parameter':
            record = record.arguments[0]
        (_, kind, key, *_), offset, shape, strides = record.arguments[:4]
        with zipfile.ZipFile(self.path) as archive:
            data = bytearray(archive.read(f'{self.folder}/data/{key}'))
        values = torch.frombuffer(data, dtype=DTYPES[kind.__name__])
        return values.as_strided(shape, strides, offset)
