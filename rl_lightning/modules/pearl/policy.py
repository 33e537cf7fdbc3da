"""A policy that infers its task, and carries what it has learned from one episode to the next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_lightning.modules.pearl.networks import TaskEncoder
from rl_lightning.nn import (
    Activation,
    ObservationEncoder,
    Spec,
    SquashedActor,
    State,
    Step,
    Tree,
    prefixed,
    unprefixed,
    with_latent,
)


class AdaptingActor(SquashedActor):
    """Gathers context for `adaptation_episodes`, and then acts on it. It records whether it `is_adapting`.

    Each episode has one latent: after adapting, a draw from the belief if it explores, and else the mean.
    While it explores, it forgets everything after one such episode, and starts again.

    Args:
        explorer: acts while adapting, in this actor's place.
    """

    reads_reward = outlives_episodes = draws_in_evaluation = True
    # The module's settings of these names.
    posterior_sampling: bool
    noisy_adaptation: bool

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        sizes: Sequence[int],
        task_encoder: TaskEncoder,
        explorer: SquashedActor | None,
        activation: Activation | None = None,
    ) -> None:
        super().__init__(spec, encoder, sizes, activation, latent_size=task_encoder.size)
        self.task_encoder, self.explorer = task_encoder, explorer

    def initial_state(self, count: int) -> State:
        tasks = self.task_encoder
        sizes = {
            "episode": (),
            "latent": (tasks.size,),
            "seen": (tasks.encoder.size,),
            "did": (self.actions.size,),
        }
        own = {name: self.is_warming_up.new_zeros(count, *size).float() for name, size in sizes.items()}
        return own | prefixed("belief", tasks.initial_state(count))

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        own = generator.normal(size=(steps, self.task_encoder.size))
        return np.concatenate([own, super().draw_noise(generator, steps)], axis=1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        tasks, first, episode = self.task_encoder, step.first, state["episode"]  # It counts from 1.
        seen = tasks.encoder(step.observation)
        last_step = tasks.describe(state["seen"], state["did"], step.previous_reward, seen, first)
        counts = (episode > 0) & (episode <= self.adaptation_episodes)
        belief = tasks.absorb(unprefixed("belief", state), last_step[None], counts)
        episode = episode + first
        if explore:
            keeps = episode <= self.adaptation_episodes + 1
            episode = torch.where(keeps, episode, 1.0)
            belief = {name: part * keeps.unsqueeze(-1) for name, part in belief.items()}
        is_adapting = episode <= self.adaptation_episodes

        has_noise, noise = bool(step.noise.shape[1]), step.noise[:, tasks.size :]
        own_noise = step.noise[:, : tasks.size] if has_noise else torch.zeros_like(state["latent"])
        evidence = belief["evidence"]
        used = {"evidence": evidence if self.posterior_sampling else evidence * ~is_adapting.unsqueeze(-1)}
        latent = tasks.latent(used, own_noise if explore else own_noise * is_adapting.unsqueeze(-1))
        latent = torch.where(first.unsqueeze(-1), latent, state["latent"])
        features = with_latent(self.encoder(step.observation), latent)
        action = self.choose(features, noise if explore else None)
        if self.noisy_adaptation and has_noise and not explore:
            action = torch.where(is_adapting.unsqueeze(-1), self.choose(features, noise), action)
        if self.explorer is not None:
            # It has no latent to vary by, so it explores in evaluation too.
            probe = self.explorer.choose(
                self.explorer.encoder(step.observation), noise if has_noise else None
            )
            action = torch.where(is_adapting.unsqueeze(-1) & ~self.is_warming_up, probe, action)
        state = {"episode": episode, "latent": latent, "seen": seen, "did": action} | prefixed(
            "belief", belief
        )
        return self.actions.to_tree(action), state, {"is_adapting": is_adapting}
