"""Callbacks that evaluate, save and steer a run."""

from rl_lightning.callbacks.evaluation import Evaluation
from rl_lightning.callbacks.snapshot import Snapshot
from rl_lightning.callbacks.throttle import AsyncThrottle
from rl_lightning.callbacks.transfer import Transfer

__all__ = ["AsyncThrottle", "Evaluation", "Snapshot", "Transfer"]
