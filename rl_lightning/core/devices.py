"""Moving small arrays between NumPy and a device. On the CPU nothing moves: both sides are one memory."""

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def shares_memory(device: torch.device) -> bool:
    return device.type == "cpu"


def with_index(device: torch.device) -> torch.device:
    """The GPU that a bare "cuda" or "mps" stands for."""
    if device.index is not None or device.type not in ("cuda", "mps"):
        return device
    return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)


def to_float64(tensor: Tensor) -> Tensor:
    """On the tensor's own device, or on the CPU if that is MPS, which has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def upload(target: Tensor, array: np.ndarray) -> None:
    """The host does not wait for a GPU, and may change `array` at once."""
    source = torch.from_numpy(array)
    if target.is_cuda:
        # PyTorch keeps a pool of pinned buffers, and reuses one only after its copy has run.
        target.copy_(source.pin_memory(), non_blocking=True)
    else:
        target.copy_(source)


class HostToDevice:
    """Write `array` in place, `send` it, and `tensor` holds it, at an address that never changes."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array = array
        self._is_shared = shares_memory(device)
        self.tensor = torch.from_numpy(array)
        if not self._is_shared:
            self.tensor = self.tensor.to(device, copy=True)

    def send(self) -> None:
        if not self._is_shared:
            upload(self.tensor, self.array)


class DeviceToHost:
    """Arrays that hold what their tensors held at the last `fetch`, which waits once for all."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: list[tuple[Tensor, Tensor]] = []

    def add(self, tensor: Tensor) -> np.ndarray:
        if shares_memory(self._device):
            return tensor.numpy()
        host = torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._copies.append((host, tensor))
        return host.numpy()

    def fetch(self) -> None:
        is_cuda = self._device.type == "cuda"
        for host, tensor in self._copies:
            host.copy_(tensor, non_blocking=is_cuda)
        if is_cuda:
            torch.cuda.current_stream(self._device).synchronize()
