"""A pretend GPU, for machines that have none: inside `with pretend("mps"):`, `Trainer()` picks it by itself.

Its tensors live in host memory, in storage that is marked with the device. They refuse what the real ones
refuse, and draw from a generator of the device's own. It runs eager code only, and says nothing about speed,
streams or rounding.
"""

import contextlib
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchgen
from lightning_fabric.accelerators import MPSAccelerator
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU = torch.device("cpu")
MEMORY = 2**31
_COPIES = {"copy_", "_foreach_copy_"}
_BLIND_TO_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "reshape_as", "view_as"}
# For these operations MPS picks kernels of its own, under other names.
_STAND_INS = {"mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "convolution", "convolution_backward"}


@contextlib.contextmanager
def pretend(kind, count=1):
    """Gives the `Accelerator`, which has `count` devices of this kind, "cuda" or "mps"."""
    accelerator = Accelerator(kind, count)
    with pytest.MonkeyPatch.context() as patch:
        (_show_cuda if kind == "cuda" else _show_mps)(patch, accelerator)
        with accelerator:
            yield accelerator


class Accelerator(TorchFunctionMode):
    """Sees each call of PyTorch's Python interface. PyTorch's own insides see only CPU tensors."""

    def __init__(self, kind, count):
        super().__init__()
        self.kind, self.current = kind, 0
        self.generators = [torch.Generator() for _ in range(count)]
        for generator in self.generators:
            generator.seed()  # As the real ones, they start from entropy.
        self.used = set()
        """The indices of the devices whose memory or generator has been touched."""

    def resolve(self, device):
        device = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        if device.type != self.kind:
            return device
        index = self.current if device.index is None else device.index
        if index >= len(self.generators):
            raise RuntimeError(f"invalid device ordinal: {device}")
        self.used.add(index)
        return torch.device(self.kind, index)

    def generator(self, device=None):
        return self.generators[self.resolve(self.kind if device is None else device).index]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _read_attribute(function, args[0])
        if name in ("device", "_parse_to") or name in _BLIND_TO_DEVICES:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":  # It keeps the strides, and so fails on rows that overlap.
            return torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype).copy_(args[0])
        if name in ("numpy", "__array__") and _place(args[0]) != CPU and not kwargs.get("force"):
            raise TypeError(f"can't convert {_place(args[0])} device type tensor to numpy. Use Tensor.cpu()")
        if name == "all_reduce" and _place(args[0]) == CPU:  # NCCL's answer.
            raise RuntimeError("No backend type associated with device type cpu")
        kwargs.pop("pin_memory", None)
        if name in _COPIES:
            _require_copyable(*args[:2])
            return function(*args, **kwargs)
        if kwargs.get("device") is None:
            device = _common_device(name, args, kwargs)
        elif (device := self.resolve(kwargs["device"])).type == self.kind:
            kwargs["device"] = CPU
        if name in ("as_tensor", "asarray") and device != _place(args[0]):
            return _mark(function(*args, **kwargs).clone(), device)
        if device.type != self.kind:
            return function(*args, **kwargs)
        with _Kernels(self.kind, self.generators[device.index]):
            result = function(*args, **kwargs)
        for tensor in _tensors(result):
            _mark(tensor, device)
        return result

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name == "cpu":
            device, dtype = CPU, None
        elif name == "cuda":
            device, dtype = (*args, kwargs.get("device"))[0], None
            device = "cuda" if device is None else device
        elif args and isinstance(args[0], Tensor):
            device, dtype = _place(args[0]), args[0].dtype
        else:
            device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        source = _place(tensor)
        device = source if device is None else self.resolve(device)
        if source.type == "mps" and dtype == torch.float64:
            raise _no_float64()
        real = CPU if device.type == self.kind else device
        return _mark(tensor.to(real, dtype or tensor.dtype, copy=copy or device != source), device)


class _Kernels(TorchDispatchMode):
    """Sees the operations that one call on a device comes down to, those of a backward pass too."""

    def __init__(self, kind, generator):
        super().__init__()
        self._kind, self._generator = kind, generator

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._kind == "mps" and operation.name() in _missing_on_mps():
            raise NotImplementedError(f"The operator '{operation.name()}' is not implemented for MPS.")
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs)
        host = torch.get_rng_state()
        torch.set_rng_state(self._generator.get_state())
        try:
            return operation(*args, **kwargs)
        finally:
            self._generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


@functools.cache
def _missing_on_mps():
    """The operations for which the installed PyTorch's table lists neither an MPS nor a generic kernel."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry.partition("(")[0]: entry for entry in table.read_text().split("\n- func: ")[1:]}

    def is_missing(entry):
        if re.search(r"^ +[\w, ]*\b(MPS|Composite\w+)\b[\w, ]*:", entry, re.MULTILINE):
            return False
        if delegate := re.search(r"^ +structured_delegate: (\S+)", entry, re.MULTILINE):
            return is_missing(entries[delegate[1]])
        return "\n  dispatch:" in entry

    return {
        f"aten::{name}" for name, entry in entries.items() if is_missing(entry) and name not in _STAND_INS
    }


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(value):
    return getattr(_storage(value), "pretends", value.device) if isinstance(value, Tensor) else CPU


def _mark(tensor, device):
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise _no_float64()
    if device != tensor.device:
        _storage(tensor).pretends = device
    return tensor


def _no_float64():
    return TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it.")


def _read_attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name == "device":
        return _place(tensor)
    if name in ("is_cpu", "is_cuda", "is_mps"):
        return name == f"is_{_place(tensor).type}"
    value = getter(tensor)
    return _mark(value, _place(tensor)) if name == "grad" and value is not None else value


def _require_copyable(targets, sources):
    for pair in zip(_tensors(targets), _tensors(sources), strict=False):
        if any(_place(each).type == "mps" for each in pair) and torch.float64 in (
            each.dtype for each in pair
        ):
            raise _no_float64()


def _common_device(name, args, kwargs):
    tensors = _tensors((args, kwargs))
    places = [_place(tensor) for tensor in tensors]
    device = next((place for place in places if place != CPU), CPU)
    if device == CPU:
        return CPU
    if name in ("__getitem__", "__setitem__"):  # Indices may be on the CPU, and values are copied.
        if places[0] == CPU and any(_place(index) != CPU for index in _tensors(args[1])):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        return places[0]
    # A CPU tensor with no dimensions counts as a number, unless it is written to or joined with others.
    is_written = re.fullmatch(r"[a-z]\w*[^_]_|__i(add|sub|mul|truediv|and|or)__", name)
    for index, (tensor, place) in enumerate(zip(tensors, places, strict=True)):
        is_number = place == CPU and not (tensor.dim() or name == "stack" or (is_written and index == 0))
        if place != device and not is_number:
            raise RuntimeError(f"Expected all tensors to be on the same device: {device}, {place} ({name})")
    return device


def _show_generators(patch, backend, accelerator):
    generator = accelerator.generator
    patch.setattr(backend, "get_rng_state", lambda device=None: generator(device).get_state())
    patch.setattr(backend, "set_rng_state", lambda state, device=None: generator(device).set_state(state))
    patch.setattr(backend, "manual_seed", lambda seed: generator().manual_seed(seed))
    patch.setattr(backend, "synchronize", lambda device=None: None)


def _show_mps(patch, accelerator):
    _show_generators(patch, torch.mps, accelerator)
    patch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    patch.setattr("torch.cuda.device_count", lambda: 0)
    patch.setattr("torch.mps.recommended_max_memory", lambda: MEMORY)
    patch.setattr("torch.mps.current_allocated_memory", lambda: 0)


def _show_cuda(patch, accelerator):
    def set_device(device):
        accelerator.current = accelerator.resolve(device).index

    def manual_seed_all(seed):
        for generator in accelerator.generators:
            generator.manual_seed(seed)

    _show_generators(patch, torch.cuda, accelerator)
    patch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: False))
    patch.setattr("torch.cuda.device_count", lambda: len(accelerator.generators))
    patch.setattr("torch.cuda.current_device", lambda: accelerator.current)
    patch.setattr("torch.cuda.set_device", set_device)
    patch.setattr("torch.cuda.manual_seed_all", manual_seed_all)
    patch.setattr("torch.cuda.init", lambda: None)
    patch.setattr("torch.cuda.mem_get_info", lambda device=None: (MEMORY, MEMORY))
    patch.setattr("torch.cuda.default_generators", _GeneratorsByIndex(accelerator))
    patch.setattr("torch.cuda.current_stream", lambda device=None: SimpleNamespace(synchronize=lambda: None))
    # Ranks talk through gloo, and DDP's C++ sees CPU tensors.
    join = torch.distributed.init_process_group
    patch.setattr(DDPStrategy, "_get_process_group_backend", lambda strategy: "gloo")
    patch.setattr("torch.distributed.init_process_group", lambda *a, device_id=None, **kw: join(*a, **kw))
    patch.setattr(DDPStrategy, "determine_ddp_device_ids", lambda strategy: None)


class _GeneratorsByIndex:
    def __init__(self, accelerator):
        self._accelerator = accelerator

    def __getitem__(self, index):
        return self._accelerator.generator(index)
