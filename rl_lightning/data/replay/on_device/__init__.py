"""Replay as tensors on one device. All shapes are fixed, so adding and sampling never wait for it."""
