"""MuZero (Schrittwieser et al. 2020, arXiv:1911.08265)."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.compiler.periods import disturb
from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds, SequenceShape
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.core.settings import BUILT, SET_UP
from rl_lightning.core.specs import Spec
from rl_lightning.modules.muzero.networks import PlanningNetworks
from rl_lightning.modules.muzero.policy import SearchPolicy
from rl_lightning.nn.atoms import UPDATES_BETWEEN_LOOKS, widened
from rl_lightning.nn.encoders import is_image
from rl_lightning.nn.functional.returns import n_step_returns
from rl_lightning.nn.functional.values import rescale, unrescale
from rl_lightning.nn.layers import target_copy
from rl_lightning.nn.maps import MapEncoder
from rl_lightning.nn.scalars import ScalarCode
from rl_lightning.training.module import RLModule
from rl_lightning.training.requirements import require_discrete, require_one_grid

_SIMULATIONS_THAT_REPAY_COMPILING = 16


class MuZeroModule(RLModule):
    """Acts by a tree search in a learned model, in a Discrete action space, with masks if the env gives them.

    It takes every argument of `RLModule` too.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        batch_size: positions in a minibatch, per rank.
        simulations: of the search before each action. 0 acts on the prior alone, and cannot be trained.
        players: 2 for self-play, in which the players alternate, and the env shows and pays the one to move.
        unroll_steps: how far the model is trained to look ahead.
        n_step: the rewards summed before a value target bootstraps.
        temperature: actions are drawn by their visits to the power of one over this. A number, a schedule, or
            a list of those, among which the envs of all workers and ranks are divided.
        root_noise_alpha: the concentration of the Dirichlet noise that explores at the root.
        root_noise_share: its weight against the prior.
        value_rescaling: learn rewards and values on a square-root scale.
        support_size: learn them as distributions over the whole numbers up to this far from 0, on that scale.
            Those atoms spread out when returns go beyond them.
            0 learns them by squared error.
        vf_coef: the weight of the value loss.
        tau: how far each update moves the target network, whose values the targets bootstrap from.
        network: "mlp", or "conv" for residual networks on a picture or a board. "auto" is "conv" on an image.
        hidden_sizes: with "mlp", the layers of each network and then the state's size: None is (64, 64).
            With "conv", the layers that predict: None is (64,).
        channels: of the convolutional networks.
        blocks: the residual blocks of their representation, and of their dynamics.
        max_grad_norm: the limit on the gradient's norm, or None.
    """

    policy: SearchPolicy
    _reach: Tensor

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count = 64,
        simulations: Count = 16,
        players: Count = 1,
        unroll_steps: Count = 5,
        n_step: Count = 20,
        temperature: ScheduleLike | Sequence[ScheduleLike] = 1.0,
        root_noise_alpha: float = 0.25,
        root_noise_share: float = 0.25,
        value_rescaling: bool = True,
        support_size: Count = 15,
        vf_coef: float = 1.0,
        tau: float = 0.02,
        network: str = "auto",
        hidden_sizes: Sequence[int] | None = None,
        channels: Count = 32,
        blocks: Count = 1,
        max_grad_norm: float | None = 5.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, hidden_sizes=hidden_sizes, max_grad_norm=max_grad_norm, **settings
        )
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.simulations = self.changeable("simulations", simulations, checks.count, 0)
        self.players = self.changeable("players", players, _check_players, until=BUILT)
        self.unroll_steps = self.changeable("unroll_steps", unroll_steps, checks.count, until=SET_UP)
        self.n_step = self.changeable("n_step", n_step, checks.count, until=SET_UP)
        self.temperature = self.changeable("temperature", temperature, checks.as_given)
        self.temperatures = _temperature_schedules(temperature)
        self.root_noise_alpha = self.changeable("root_noise_alpha", root_noise_alpha, checks.number, 1e-3)
        self.root_noise_share = self.changeable("root_noise_share", root_noise_share, checks.number, 0, 1)
        self.value_rescaling = self.changeable("value_rescaling", value_rescaling, checks.flag, until=BUILT)
        self.support_size = self.changeable("support_size", support_size, checks.count, 0, until=BUILT)
        self.vf_coef = self.changeable("vf_coef", vf_coef, checks.number, 0)
        self.tau = self.changeable("tau", tau, checks.number, 0, 1)
        self.network = self.changeable(
            "network", network, checks.choice, ["auto", "mlp", "conv"], until=BUILT
        )
        self.channels = self.changeable("channels", channels, checks.count, 2, until=BUILT)
        self.blocks = self.changeable("blocks", blocks, checks.count, until=BUILT)
        self.discount = self._signed_discount()

    def check_settings(self) -> None:
        super().check_settings()
        if self.active_updates:
            self._require_search()

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "temperature":
            self._change_temperatures(_temperature_schedules(value))
        self.discount = self._signed_discount()
        if self.spec is not None:
            self._tune_search()

    def _change_temperatures(self, schedules: list[Schedule]) -> None:
        if self.active_updates:
            if len(schedules) != len(self.temperatures):
                raise ValueError(
                    f"This run divides its envs among {len(self.temperatures)} values of temperature. Assign "
                    "as many, or assign it before or after `fit`."
                )
            for schedule in schedules:
                schedule.require_horizon(self.source.plan.horizon)
        elif self.spec is not None and len(schedules) != len(self.temperatures):
            self.policy.temperatures = self.policy.temperatures.new_ones(len(schedules))
        self.temperatures = schedules

    def _signed_discount(self) -> float:
        """What is good for the player who moves next is bad for this one."""
        return self.gamma if self.players == 1 else -self.gamma

    def _tune_search(self) -> None:
        policy = self.policy
        policy._simulations, policy._discount = self.simulations, self.discount
        policy._noise_alpha, policy._noise_share = self.root_noise_alpha, self.root_noise_share
        policy.is_always_compiled = (
            bool(self.compiled) and self.simulations >= _SIMULATIONS_THAT_REPAY_COMPILING
        )

    def _require_search(self) -> None:
        if not self.simulations:
            raise ValueError("MuZeroModule learns from its search, so training needs simulations above 0.")

    def data_needs(self) -> DataNeeds:
        replay = ReplayNeeds(
            self.batch_size,
            self.gamma,
            self.n_step,
            ratio=8 * (self.unroll_steps + 1),
            warmup_steps=1000,
            prioritized=True,
            sequences=SequenceShape(0, self.unroll_steps + 1, stride=1),
            takes_stored_data=False,
        )
        env, steps = ("CartPole-v1", 60_000) if self.players == 1 else ("rl_lightning/TicTacToe-v0", 200_000)
        return DataNeeds(env, 16, 4, steps, replay, self.players)

    def build_networks(self, spec: Spec) -> None:
        require_discrete(self, spec)
        transforms = (rescale, unrescale) if self.value_rescaling else (torch.clone, torch.clone)
        code = ScalarCode(2 * self.support_size + 1, self.support_size, *transforms)
        self.policy = SearchPolicy(
            self._make_networks(spec, code),
            self.simulations,
            self.discount,
            self.root_noise_alpha,
            self.root_noise_share,
            len(self.temperatures),
        )
        self._tune_search()
        self.register_buffer("_reach", torch.zeros(()), persistent=False)  # Of targets since the last look.
        self.target = target_copy(self.policy.networks)
        for addon in self.addons:
            addon.build(spec, self.target.state_size)

    def _make_networks(self, spec: Spec, code: ScalarCode) -> PlanningNetworks:
        is_picture = not spec.observations.is_nested and is_image(spec.observations.leaves[0])
        if self.network == "mlp" or (self.network == "auto" and (self.encoder_factory or not is_picture)):
            return PlanningNetworks(
                self.make_encoder(spec), spec.masks.size, code, self.hidden_sizes or (64, 64)
            )
        require_one_grid(self, spec, "network='conv'", "network='mlp'")
        encoder = self.make_encoder(spec, functools.partial(MapEncoder, channels=self.channels))
        sizes = (64,) if self.hidden_sizes is None else self.hidden_sizes
        shape: Any = encoder.network.shape
        return PlanningNetworks(encoder, spec.masks.size, code, sizes, shape, self.blocks)

    def schedules(self) -> list[Schedule]:
        return [*super().schedules(), *self.temperatures]

    def anneal(self) -> None:
        super().anneal()
        temperatures = [schedule(self.remaining) for schedule in self.temperatures]
        self.policy.temperatures.copy_(torch.tensor(temperatures))
        self.step_metrics["train/temperature"] = sum(temperatures) / len(temperatures)

    def make_updates(self) -> None:
        self._require_search()
        self.replay_loop.add_update(self.losses, self.encode, self.only_optimizer())
        self.replay_loop.add_targets({self.target: self.policy.networks}, self.tau)

    def learn(self, batch: TensorDict) -> None:
        self.active_updates[0].step()
        self.replay_loop.update_targets()
        if self.support_size and not self.updates % UPDATES_BETWEEN_LOOKS:
            self._cover_returns()

    def _cover_returns(self) -> None:
        limit, reach = self.target.code.limit, float(self.ranks.sum(self._reach)) / self.ranks.size
        self._reach.zero_()
        if reach > limit:
            for networks in (self.policy.networks, self.target):
                networks.widen(widened(0, limit, 0, reach)[1])
            disturb()

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | ({"support_limit": self.target.code.limit} if self.spec else {})

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for networks in (self.policy.networks, self.target) if self.spec else ():
            networks.code.set_limit(state.get("support_limit", self.support_size))

    def encode(self, batch: TensorDict) -> Tensor:
        """The model sees only a sequence's first observation, but addons are owed the features of all."""
        return self.policy.networks.represent((batch if self.addons else batch[:1])["observation"])

    def value_targets(self, batch: TensorDict) -> Tensor:
        """For the first step and each unrolled one. 0 beyond the episode's end."""
        with acting_mode(self):
            later = self.target.represent(batch[self.n_step :]["observation"])
            value = self.target.code(self.target.predict(later)[1])
        # An earlier value is read only at a time limit, whose observation also fills the last place.
        value = torch.cat([value[-1:].expand(self.n_step, -1), value])
        valid = batch["valid"]
        returns = n_step_returns(
            batch["reward"], value, batch["terminated"], valid, self.discount, self.n_step
        )
        return returns * valid[: len(returns)]

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`, and a `priority` for each column."""
        networks, steps = self.policy.networks, batch[: self.unroll_steps + 1]
        valid = steps["valid"]
        # The search does not know when an episode ends, so any action after that must lead to nothing.
        is_known = valid | (batch["terminated"].sum(0) > 0)
        actions = torch.where(
            valid, steps["action"], torch.randint_like(steps["action"], networks.one_hot.size)
        )
        states = [features[0]]
        for action in actions[:-1].unbind():
            state = networks.advance(states[-1], action)
            states.append(state.lerp(state.detach(), 0.5))  # Halves the gradient at each step back.
        logits, value, reward = networks.predict(torch.stack(states))

        def weighed(first: Tensor | float, later: Tensor) -> Tensor:
            return (batch["weight"][0] * (first + later.mean(0))).mean()

        target = self.value_targets(batch)
        self._reach.copy_(self._reach.maximum(networks.code.reach(target, steps["reward"])))
        policy_loss = -(steps["search_policy"] * logits.log_softmax(-1)).sum(-1) * valid
        value_loss = self.vf_coef * networks.code.loss(value, target) * is_known
        first_value = networks.code(value[0].detach())
        return {
            "policy": weighed(policy_loss[0], policy_loss[1:]),
            "value": weighed(value_loss[0], value_loss[1:]),
            "reward": weighed(0.0, networks.code.loss(reward[1:], steps["reward"][:-1]) * is_known[:-1]),
            "train/value": first_value.mean(),
            "priority": (first_value - target[0]).abs(),
        }


def _check_players(name: str, value: Any) -> int:
    return int(checks.choice(name, value, [1, 2]))


def _temperature_schedules(setting: Any) -> list[Schedule]:
    several = setting if isinstance(setting, list | tuple) and setting else [setting]
    return [Schedule("temperature", each) for each in several]
