"""Probabilistic embeddings for actor-critic RL (Rakelly et al. 2019, arXiv:1903.08254)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, TaskShape
from rl_lightning.core.policy import State, acting_mode
from rl_lightning.core.settings import BUILT, SET_UP
from rl_lightning.core.specs import Spec
from rl_lightning.modules.pearl.networks import TaskEncoder
from rl_lightning.modules.pearl.policy import AdaptingActor
from rl_lightning.modules.sac.module import SACModule, soft_value
from rl_lightning.nn.critics import Critics
from rl_lightning.nn.functional.losses import gaussian_kl
from rl_lightning.nn.heads import FlatActions
from rl_lightning.nn.layers import target_copy
from rl_lightning.nn.policies.continuous import SquashedActor
from rl_lightning.training.actor_critic_module import critic_terms


class PEARLModule(SACModule):
    """SAC on a latent that it infers from a few episodes of a task. Use it with a `MultiTaskDataModule`.

    It takes SAC's arguments too.

    Args:
        latent_size: of the latent.
        adaptation_episodes: those that gather context, before one acts on it. Evaluation scores that one.
        tasks_per_batch: the tasks in a minibatch. `batch_size` must be a multiple of it.
        context_size: the steps in a row that a task gives for its context, of which those from adapting
            count. Make it about `adaptation_episodes` + 1 episodes.
        recent_steps: the context is from this many of the task's latest steps, since it should look like
            what the policy gathers now.
        kl_coef: the weight of the belief's KL from a standard normal. Only that and the critics train it.
        recurrent: an LSTM reads the context in order, and not each step alone: True for 64 units, or a size.
        explorer: a second SAC gathers the context. It sees no latent, and is paid for what each step adds
            to the context: how far it lowers the belief's entropy.
    """

    policy: AdaptingActor

    def __init__(
        self,
        *,
        latent_size: Count = 4,
        adaptation_episodes: Count = 2,
        tasks_per_batch: Count = 16,
        context_size: Count = 64,
        recent_steps: Count = 400,
        kl_coef: float = 0.01,
        recurrent: bool | int = False,
        explorer: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.latent_size = self.changeable("latent_size", latent_size, checks.count, until=BUILT)
        self.adaptation_episodes = self.changeable("adaptation_episodes", adaptation_episodes, checks.count)
        self.tasks_per_batch = self.changeable("tasks_per_batch", tasks_per_batch, checks.count, until=SET_UP)
        self.context_size = self.changeable("context_size", context_size, checks.count, until=SET_UP)
        self.recent_steps = self.changeable("recent_steps", recent_steps, checks.count, until=SET_UP)
        self.kl_coef = self.changeable("kl_coef", kl_coef, checks.number, 0)
        self.memory_size = checks.memory_size(recurrent)
        self.has_explorer = checks.flag("explorer", explorer)
        if self.reward_normalizer is not None:
            raise ValueError(
                "PEARLModule infers a task from raw rewards. Use reward_scale, not normalize_rewards."
            )

    def check_settings(self) -> None:
        super().check_settings()
        checks.count("recent_steps", self.recent_steps, self.context_size)
        if self.batch_size % self.tasks_per_batch:
            raise ValueError(
                f"batch_size={self.batch_size} is no multiple of tasks_per_batch={self.tasks_per_batch}."
            )
        if self.n_step != 1:
            raise ValueError("PEARLModule infers a task from single steps. Leave n_step at 1.")

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "adaptation_episodes" and self.spec is not None:
            self.policy.adaptation_episodes = self.adaptation_episodes

    @property
    def task_shape(self) -> TaskShape:
        return TaskShape(self.tasks_per_batch, self.context_size, self.recent_steps)

    def data_needs(self) -> DataNeeds:
        changes: Any = {"per_task": self.task_shape, "takes_stored_data": False, "warmup_steps": 4000}
        replay = dataclasses.replace(self.replay_needs(), ratio=self.batch_size / 8, **changes)
        return DataNeeds("rl_lightning/HiddenGoal-v0", 8, rollout_steps=1, total_steps=60_000, replay=replay)

    def make_actor(self, spec: Spec, sizes: Sequence[int]) -> AdaptingActor:
        actions = FlatActions(spec.actions).size
        tasks = TaskEncoder(self.make_encoder(spec), actions, sizes, self.latent_size, self.memory_size)
        explorer = SquashedActor(spec, self.make_encoder(spec), sizes) if self.has_explorer else None
        return AdaptingActor(spec, self.make_encoder(spec), sizes, tasks, explorer, self.adaptation_episodes)

    def build_beside_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        if self.has_explorer:
            self.explorer_critics = Critics(
                self.make_encoder(spec), self.policy.actions.size, sizes, self.n_critics
            )

    def make_targets(self) -> dict[nn.Module, nn.Module]:
        if not self.has_explorer:
            return super().make_targets()
        self.target_explorer_critics = target_copy(self.explorer_critics)
        return super().make_targets() | {self.target_explorer_critics: self.explorer_critics}

    def actor_parameters(self) -> list[Tensor]:
        inferring = set(self.policy.task_encoder.parameters())
        return [weight for weight in super().actor_parameters() if weight not in inferring]

    def describe(self, steps: TensorDict, leading: torch.Size) -> Tensor:
        tasks, action = self.policy.task_encoder, self.policy.actions.from_tree(steps["action"], leading)
        seen, later = (tasks.encoder(steps[name]) for name in ("observation", "next_observation"))
        return tasks.describe(seen, action, steps["reward"], later, steps["terminated"] | steps["truncated"])

    def information_gain(self, batch: TensorDict, known: State) -> Tensor:
        """Of each step of a minibatch, over what is `known` of its task."""
        encoder = self.policy.task_encoder
        after = encoder.absorb(known, self.describe(batch, batch.shape), batch["valid"])
        return (encoder.belief(known)[1] - encoder.belief(after)[1]).sum(-1).unsqueeze(0)

    def latent(self, batch: TensorDict) -> Tensor:
        """One draw for each task, repeated over its columns. The KL and the gain are left in the batch."""
        (tasks, length, _), counts = self.task_shape, batch["context", "is_adapting"]
        steps = self.describe(batch["context"], counts.shape)
        steps, counts = steps.view(tasks, -1, steps.shape[-1]), counts.view(tasks, -1)
        encoder = self.policy.task_encoder
        known = encoder.absorb(
            encoder.initial_state(tasks), steps[:, :length].transpose(0, 1), counts[:, :length].T
        )
        mean, log_std = encoder.belief(known)
        zeros = torch.zeros_like(mean)
        batch["kl"] = gaussian_kl(mean, log_std, zeros, zeros).sum(-1).mean().expand(batch.shape)

        def by_column(each: Tensor) -> Tensor:
            return each.unsqueeze(1).expand(-1, batch.shape[1] // tasks, -1).flatten(0, 1)

        if self.has_explorer:
            with acting_mode(self):
                batch["gain"] = self.information_gain(batch, {name: by_column(known[name]) for name in known})
        return by_column(mean + log_std.exp() * torch.randn_like(mean)).unsqueeze(0)

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = super().critic_losses(batch, features)
        terms["kl"] = self.kl_coef * batch["kl"][0, 0]
        if (explorer := self.policy.explorer) is not None:
            critics, targets = self.explorer_critics, self.target_explorer_critics
            gain = batch["gain"]
            with acting_mode(self):
                own, seen = (each.encoder(batch["next_observation"]) for each in (explorer, targets))
                target = (
                    gain + batch["discount"] * soft_value(explorer, own, targets, seen, self.temperature())[0]
                )
            action = explorer.actions.from_tree(batch["action"], batch.shape)
            values = critics(critics.encoder(batch["observation"]), action)
            terms["explorer_critic"] = critic_terms(values, target, batch["weight"], scale=0.5)["critic"]
            terms["train/information_gain"] = gain.mean()
        return terms

    def actor_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = super().actor_losses(batch, features)
        if (explorer := self.policy.explorer) is not None:
            with acting_mode(self):
                seen = self.explorer_critics.encoder(batch["observation"])
            own = explorer.encoder(batch["observation"])
            terms["explorer"] = -soft_value(explorer, own, self.explorer_critics, seen, self.temperature())[
                0
            ].mean()
        return terms
