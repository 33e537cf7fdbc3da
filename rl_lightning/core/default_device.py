"""Has torch make new tensors on a device, for code that names none."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors


class DefaultDevice(TorchFunctionMode):
    """As `with device:`, which goes beneath all other modes, and so would hide the device from them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._target = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": self._target}
        return func(*args, **kwargs)
