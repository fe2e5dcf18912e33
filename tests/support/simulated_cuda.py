"""A CUDA device without a GPU, so that a device mistake fails on any machine.

Its tensors are the CPU's, with a mark on their storage, which views share. They claim `cuda:0`,
and each torch call on them is refused where CUDA would refuse it, or where two streams would race.
The arithmetic is the CPU's, and so is autocast's choice of types. Backward passes are not checked.
Its JPEG decoder is Pillow, held to nvJPEG's limits.
"""

import io
import os
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import mmengine.device.utils
import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

NAME, PEAK_MEMORY, MEMORY = 'Simulated GPU', 123 * 2**20, 2**34
CPU, CUDA = torch.device('cpu'), torch.device('cuda:0')

# These read no values, and so take tensors from anywhere.
DESCRIBING = {'__len__', 'dim', 'size', 'numel', 'is_floating_point', 'untyped_storage'}
DESCRIBING |= {'_has_compatible_shallow_copy_type', '_parse_to', 'view_as', 'expand_as'}
JOINING = {'cat', 'concat', 'stack', 'hstack', 'vstack'}  # These take no scalar of the CPU.
PRODUCTS = {'matmul', '__matmul__', '__rmatmul__', 'mm', 'bmm', 'mv', 'addmm', 'linear'}
WAITING = {'item', 'tolist', '__bool__', '__int__', '__float__', 'nonzero'}
AUGMENTED = {f'__i{name}__' for name in ('add', 'sub', 'mul', 'truediv', 'and', 'or')}


class Stream:
    """`seen` says how far it has waited for each stream. Its own entry is its clock."""

    def __init__(self, device=None, priority=0):
        self.seen, self.busy = Counter({self: 1}), False

    def synchronize(self):
        self.busy = False

    def wait_stream(self, other):
        self.seen |= other.seen
        other.seen[other] += 1

    def is_capturing(self):
        return False


@dataclass
class Memory:
    """The mark on a storage: which stream filled it, when, and which streams it is kept for."""

    stream: Stream
    time: int
    kept_for: set[Stream]


def storage_of(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def memory_of(tensor):
    return getattr(storage_of(tensor), 'simulated', None)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def is_cuda(device):
    if isinstance(device, torch.Tensor):
        return bool(memory_of(device))
    device = torch.device('cuda', device) if isinstance(device, int) else torch.device(device)
    if device.type == 'cuda' and device.index:
        raise RuntimeError('CUDA error: invalid device ordinal')
    return device.type == 'cuda'


def record_stream(tensor, stream):
    if not memory_of(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with a tensor of the CPU.")
    memory_of(tensor).kept_for.add(stream)


def refuse_mixture(name):
    raise RuntimeError(
        'Expected all tensors to be on the same device, but found at least two devices, '
        f'cuda:0 and cpu! (in {name})'
    )


class SimulatedCuda(TorchFunctionMode):
    """`calls` counts the device's torch calls by name, and `side_calls` those on a side stream."""

    def __init__(self):
        super().__init__()
        self.process = os.getpid()
        self.default_stream = self.stream = Stream()
        self.calls, self.side_calls, self.pinned = Counter(), Counter(), 0
        self.decoded = []  # The pixels of each image, for every call of the JPEG decoder.
        self.tells_waits, self.memory_fraction = False, 1.0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == '__get__':
            return self._attribute(func, *args)
        if name in DESCRIBING or (name == '__set__' and func.__self__.__name__ == 'data'):
            return func(*args, **kwargs)
        if name in ('to', 'cpu', 'cuda', 'type_as'):
            return self._move(name, *args, **kwargs)

        inputs = tensors_in([args, *kwargs.values()])
        on_device = any(map(memory_of, inputs))
        if on_device:
            self._use(name, inputs)
            self._check(name, inputs, args, kwargs)
        if name in ('tensor', 'as_tensor') and not torch.is_tensor(args[0]):
            on_device = False  # A list is read number by number.
        if kwargs.get('device') is not None:
            if name == 'as_tensor' and torch.is_tensor(args[0]):
                return self._move('to', *args, **kwargs)
            if on_device := is_cuda(kwargs['device']):
                kwargs = dict(kwargs, device=CPU)
        if on_device and kwargs.get('generator') is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")

        result = func(*args, **kwargs)
        if name == 'grad':
            for source, gradient in zip(tensors_in(args[1]), result, strict=True):
                if gradient is not None and memory_of(source):
                    self._place(gradient)
        elif on_device and (name != '__getitem__' or memory_of(args[0])):
            for tensor in tensors_in(result):
                if not any(storage_of(tensor) is storage_of(given) for given in inputs):
                    self._place(tensor)
        return result

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        if not memory_of(tensor):
            return value
        if torch.is_tensor(value):  # Such as a gradient.
            return self._place(value)
        claims = dict(device=CUDA, is_cuda=True, is_cpu=False)
        return claims.get(getattr(getter.__self__, '__name__', None), value)

    def _move(self, name, tensor, *args, **kwargs):
        target = kwargs.pop('device', None)
        if args and isinstance(args[0], str | int | torch.device | torch.Tensor):
            target, *args = args
        if target is None:
            target = dict(cpu=CPU, cuda=CUDA).get(name)
        if torch.is_tensor(target):
            kwargs['dtype'] = target.dtype
        was = bool(memory_of(tensor))
        will = was if target is None else is_cuda(target)
        if was:
            self._use(name, [tensor])
            if not will:
                self._wait()
        dtype = args[0] if args and name == 'to' else kwargs.get('dtype')
        moved = tensor.to(CPU, dtype, copy=kwargs.get('copy', False) or was != will)
        return self._place(moved) if will else moved

    def _place(self, tensor):
        if os.getpid() != self.process:
            raise RuntimeError('Cannot re-initialize CUDA in forked subprocess.')
        if not memory_of(tensor):
            if storage_of(tensor).nbytes() > self.memory_fraction * MEMORY:
                raise torch.OutOfMemoryError('CUDA out of memory.')
            stream = self.stream
            storage_of(tensor).simulated = Memory(stream, stream.seen[stream], {stream})
        return tensor

    def _use(self, name, inputs):
        """CUDA would raise neither of these errors. It would give wrong values now and then."""
        self.calls[name] += 1
        self.stream.busy = True
        if name in WAITING:
            self._wait()
        self.side_calls[name] += self.stream is not self.default_stream
        for memory in filter(None, map(memory_of, inputs)):
            if self.stream.seen[memory.stream] < memory.time:
                raise RuntimeError(f'{name} reads what another stream makes, without wait_stream.')
            if memory.stream is not self.default_stream and self.stream not in memory.kept_for:
                raise RuntimeError(f"{name} reads a side stream's memory, without record_stream.")

    def _wait(self):
        if self.tells_waits:
            warnings.warn('called a synchronizing CUDA operation', stacklevel=1)

    def _check(self, name, inputs, args, kwargs):
        if name in ('numpy', '__array__') and not kwargs.get('force'):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu().")
        if name in PRODUCTS and not inputs[0].is_floating_point():
            raise RuntimeError(f'"addmm_cuda" not implemented for {inputs[0].dtype}')
        if name in ('__getitem__', '__setitem__'):
            indices = [index for index in tensors_in(args[1]) if index.ndim]
            if not memory_of(args[0]) and any(map(memory_of, indices)):
                raise RuntimeError('indices should be either on cpu or on the same device (cpu)')
            # With slices and numbers alone, an assignment is a copy, which may cross devices.
            for value in tensors_in(args[2:]) if indices else []:
                if value.ndim and is_cuda(value) != is_cuda(args[0]):
                    refuse_mixture(name)
        elif name not in ('copy_', 'grad'):
            in_place = name in AUGMENTED or (name.endswith('_') and not name.endswith('__'))
            written = tensors_in([args[0] if in_place else None, kwargs.get('out')])
            strict = inputs if name in JOINING else [t for t in inputs if t.ndim] + written
            if not all(map(memory_of, strict)):
                refuse_mixture(name)

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def decode_jpegs(self, files, mode, device):
        """It ignores metadata, fills in a cut file, and differs from Pillow in the last bit."""
        # CUDA would not raise this either.
        assert not self.stream.busy, 'nvJPEG writes to memory that queued kernels may still read.'
        images = [Image.open(io.BytesIO(file.numpy().tobytes() + b'\xff\xd9')) for file in files]
        if any(image.mode == 'CMYK' for image in images):
            raise RuntimeError('Unknown chroma subsampling')
        self.decoded.append([image.width * image.height for image in images])
        arrays = (np.array(image.convert('RGB')) ^ 1 for image in images)
        return [self._place(torch.from_numpy(a).permute(2, 0, 1).contiguous()) for a in arrays]

    def pin(self, tensor):
        if memory_of(tensor):
            raise RuntimeError('cannot pin a CUDA tensor: only dense CPU tensors can be pinned')
        self.pinned += 1
        return tensor.clone()


@contextmanager
def simulated_cuda(bfloat16=True):
    """Within it, this thread has one GPU. After it, the tensors there are plain CPU tensors."""
    gpu, start_autocast = SimulatedCuda(), torch.autocast.__init__

    def autocast(self, device_type, dtype=None, *args, **kwargs):
        if device_type == 'cuda':
            device_type, dtype = 'cpu', dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    def answer(value):
        return lambda *_, **__: value

    both = dict(
        is_available=answer(True),
        device_count=answer(1),
        current_stream=lambda device=None: gpu.stream,
    )
    stand_ins = {
        torch.cuda: dict(
            both,
            Stream=Stream,
            stream=gpu.on_stream,
            synchronize=lambda device=None: gpu.calls.update(['synchronize']),
            current_device=answer(0),
            get_device_name=answer(NAME),
            get_device_properties=answer(SimpleNamespace(name=NAME, total_memory=MEMORY)),
            is_bf16_supported=answer(bfloat16),
            is_current_stream_capturing=answer(False),
            manual_seed_all=answer(None),
            max_memory_allocated=answer(PEAK_MEMORY),
            reset_peak_memory_stats=answer(None),
            empty_cache=answer(None),
            memory_reserved=answer(0),
            mem_get_info=answer((MEMORY, MEMORY)),
            set_per_process_memory_fraction=lambda share: setattr(gpu, 'memory_fraction', share),
            set_sync_debug_mode=lambda mode: setattr(gpu, 'tells_waits', mode == 'warn'),
        ),
        torch.ops.image: dict(decode_jpegs_cuda=gpu.decode_jpegs),
        torch.accelerator: dict(
            both,
            current_accelerator=answer(torch.device('cuda')),
            current_device_index=answer(0),
            set_device_index=answer(None),
        ),
        torch.autocast: dict(__init__=autocast),
        # The mode would see neither: a loader's workers have a thread pin for them, and torch
        # takes no stream but its own.
        torch.Tensor: dict(
            pin_memory=lambda tensor: gpu.pin(tensor),
            record_stream=record_stream,
        ),
        mmengine.device.utils: dict(DEVICE='cuda'),
    }
    with pytest.MonkeyPatch.context() as patch, gpu:
        for owner, members in stand_ins.items():
            for name, value in members.items():
                patch.setattr(owner, name, value)
        yield gpu
