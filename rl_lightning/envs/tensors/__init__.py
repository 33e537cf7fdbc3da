"""Envs that step many copies at once, as tensors: our own `TensorEnv`, and simulators that speak torch."""
