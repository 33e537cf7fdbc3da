"""Callbacks that evaluate and save a run."""

from rl_lightning.callbacks.evaluation import Evaluation
from rl_lightning.callbacks.snapshot import Snapshot

__all__ = ["Evaluation", "Snapshot"]
