"""Sums of small CPU tensors between ranks on one machine.

gloo hands each message to threads of its own, which wait for the CPU that their rank is pinned to. Here the
calling thread does the work: rank 0 adds up what the others send, and sends that back.
"""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOST_BYTES = 4_000_000  # That rank 0 takes in for one sum. Beyond it, gloo's ring is quicker.
_TIMEOUT_SECONDS = 1800  # As gloo's.


class LocalSums:
    """Every rank makes one, together. It `takes` nothing unless all of them can reach rank 0."""

    def __init__(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:
        self._rank, self._size = rank, size
        self._peers: list[socket.socket] = []
        with contextlib.ExitStack() as stack:
            listener = path = None
            with contextlib.suppress(OSError, AttributeError):  # Windows has no such sockets.
                if rank == 0:  # The folder keeps other users out.
                    name = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
                    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                    listener.bind(name)
                    listener.listen(size)
                    path = name
            path = gather(path)[0]
            if not all(gather(path is not None and (rank == 0 or self._join(path)))):
                self.close()
            elif listener is not None:
                accepted = [listener.accept()[0] for _ in range(size - 1)]
                # A fixed order of adding keeps a run reproducible.
                self._peers = sorted(accepted, key=lambda peer: peer.recv(4, socket.MSG_WAITALL))
        for peer in self._peers:
            peer.settimeout(_TIMEOUT_SECONDS)

    def takes(self, tensor: Tensor) -> bool:
        is_small = 0 < tensor.nbytes * (self._size - 1) <= _MOST_BYTES
        return bool(self._peers) and is_small and tensor.is_cpu and tensor.is_contiguous()

    def sum(self, tensor: Tensor) -> None:
        tensor = tensor.detach().view(-1)
        own = _bytes_of(tensor)
        try:
            if self._rank:
                self._peers[0].sendall(own)
                _fill(own, self._peers[0])
                return
            part = torch.empty_like(tensor)
            for peer in self._peers:
                _fill(_bytes_of(part), peer)
                tensor += part
            for peer in self._peers:
                peer.sendall(own)
        except OSError as error:
            self.close()
            raise RuntimeError(
                f"Another rank has failed or hangs ({error}). Its own error says why."
            ) from None

    def close(self) -> None:
        while self._peers:
            self._peers.pop().close()

    def _join(self, path: str) -> bool:
        try:
            self._peers = [socket.socket(socket.AF_UNIX)]
            self._peers[0].connect(path)
            self._peers[0].sendall(self._rank.to_bytes(4, "big"))
        except (OSError, AttributeError):
            return False
        return True


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def _fill(target: memoryview, peer: socket.socket) -> None:
    while len(target):
        if not (count := peer.recv_into(target)):
            raise ConnectionError("it closed the connection")
        target = target[count:]
