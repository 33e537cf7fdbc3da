"""The `training_step` of every module that learns from replay."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.core.arrays import Arrays
from rl_lightning.core.contracts import ReplayFeed
from rl_lightning.core.policy import acting_mode
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.training.batches import Staging, to_arrays, to_batch
from rl_lightning.training.updates.targets import TargetUpdate
from rl_lightning.training.updates.update import Update

if TYPE_CHECKING:
    from rl_lightning.training.module import RLModule

Encode = Callable[[TensorDict], Tensor]
FeatureLosses = Callable[[TensorDict, Tensor], dict[str, Tensor]]


class ReplayLoop:
    """Collects, stores, and calls the module's `learn` on each minibatch that the replay ratio allows.

    A step of the Trainer costs more than a small update, so one `training_step` holds many such rounds. Each
    collection still acts with the latest weights.
    """

    def __init__(self, module: "RLModule", batch_size: int) -> None:
        self._module = module
        self._staging: Staging | None = None
        self._priorities = torch.zeros(batch_size, device=module.device)
        self._has_priorities = False
        self._target_updates: list[TargetUpdate] = []
        self._following_tau: list[TargetUpdate] = []
        # Those of targets too: their scale must not lag behind replay's.
        encoders = (part for part in module.modules() if isinstance(part, ObservationEncoder))
        self._encoders = [encoder for encoder in encoders if encoder.normalizes]

    def add_update(
        self, losses: FeatureLosses, encode: Encode, optimizer: Optimizer, *, is_main: bool = True
    ) -> Update:
        """An update whose `losses` get a minibatch and the features that `encode` makes of it.

        The main update also minimises the addons' losses, and gives a `priority` per column beside its terms.
        """
        module = self._module

        def minibatch_losses(batch: TensorDict) -> dict[str, Tensor]:
            batch = self.prepared(batch)
            features = encode(batch)
            terms = dict(losses(batch, features))
            if "priority" in terms:
                self._has_priorities = True
                self._priorities.copy_(terms.pop("priority").detach().reshape(-1))
            return module.with_addon_losses(terms, batch, features) if is_main else terms

        return module.add_update(minibatch_losses, optimizer)

    def prepared(self, batch: TensorDict) -> TensorDict:
        """A minibatch as losses get it. This may change the one that it is given."""
        if (normalizer := self._module.reward_normalizer) is not None:
            batch["reward"] = normalizer.scale(batch["reward"])
        for addon in self._module.addons:
            batch = addon.transform_minibatch(batch)
        return batch

    def add_targets(self, sources: dict[torch.nn.Module, torch.nn.Module], tau: float) -> None:
        """Target networks, each with the network that it follows. Given the module's `tau`, they track it."""
        self._target_updates.append(TargetUpdate(sources, tau, self._module.compiles))
        if tau is getattr(self._module, "tau", None):  # Not ==: a rate of its own may happen to be equal.
            self._following_tau.append(self._target_updates[-1])

    def update_targets(self, times: int = 1) -> None:
        for target_update in self._target_updates:
            target_update(times)

    def run(self, feed: ReplayFeed) -> None:
        module = self._module
        is_loaded = False
        counters = vars(module)  # A module's `__setattr__` is slow beside a small update.
        self._follow_settings(feed)
        module.anneal()
        for block in feed.stored():
            if ("action_mask",) in block:
                module.saw_masks |= not block["action_mask",][block["valid",]].all()
            feed.keep(self._digest(block))
        for collection in feed.collections():
            counters["env_steps"] += feed.store(self._digest(collection))
            for minibatch in feed.minibatches():
                if not is_loaded:
                    staging, is_loaded = self._load(minibatch), True
                staging.fill(minibatch)
                module.learn(staging.batch)
                counters["updates"] += 1
                if feed.is_prioritized:
                    feed.reprioritize(self._latest_priorities())
            for addon in module.addons:
                addon.learn(module)
            module.anneal()
        if feed.ratio is not None:
            module.step_metrics["replay/ratio"] = feed.ratio

    def _follow_settings(self, feed: ReplayFeed) -> None:
        module: Any = self._module
        needs = module.data_needs().replay
        feed.follow(needs)
        if needs.batch_size != len(self._priorities):
            self._staging, self._priorities = None, self._priorities.new_zeros(needs.batch_size)
        for target_update in self._following_tau:
            target_update.tau = module.tau

    def _latest_priorities(self) -> np.ndarray:
        if not self._has_priorities:
            raise ValueError(
                f"Replay is prioritised, but the losses of {type(self._module).__name__} hold no 'priority'. "
                "Return one value per sample under that name, or set prioritized=False."
            )
        return self._priorities.cpu().numpy()

    def _load(self, example: Arrays) -> Staging:
        """Once a `training_step`, since between two a callback may freeze or replace weights."""
        self._staging = self._staging or Staging(example, self._module.device)
        self._module.latest_batch = self._staging.batch
        for update in self._module.active_updates:
            update.load(self._staging.batch, in_place=True)
        return self._staging

    def _digest(self, collection: Arrays) -> Arrays:
        """What addons and normalisers do with fresh experience."""
        module = self._module
        if not (collection and (module.addons or self._encoders or module.reward_normalizer)):
            return collection
        batch = to_batch(collection).to(module.device)
        for encoder in self._encoders:
            encoder.update_statistics(batch["observation"], batch["valid"], module.ranks.sum)
        if module.addons:
            with acting_mode(module):
                for addon in module.addons:
                    batch = addon.transform_collection(batch)
            collection = to_arrays(batch)
        if module.reward_normalizer is not None:
            module.reward_normalizer(
                batch["reward"], batch["first"], batch["valid"], module.gamma, module.ranks.sum
            )
        return collection
