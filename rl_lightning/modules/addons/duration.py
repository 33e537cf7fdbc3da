"""Discounting for steps that take unequal times (Sutton et al. 1999, "Between MDPs and semi-MDPs")."""

from tensordict import TensorDict

from rl_lightning.training.addon import Addon, AddonHost, AdvantageEstimator


class DurationDiscount(Addon):
    """What follows a step is discounted by gamma to the power of `info["duration"]`, from `MacroSteps`.

    It works with PPO and its relatives, and with modules that replay single steps.
    """

    info = {"duration": "how many primitive steps it took, which the wrapper MacroSteps gives"}  # noqa: RUF012

    def attach(self, module: AddonHost) -> None:
        self.follow_settings(module)

    def begin(self, module: AddonHost) -> None:
        if not (
            "gamma" in module.declared_settings
            if self._is_replayed
            else isinstance(module, AdvantageEstimator)
        ):
            raise ValueError(
                f"{type(module).__name__} takes no discount for each step, so DurationDiscount would do "
                f"nothing."
            )

    def follow_settings(self, module: AddonHost) -> None:
        replay = module.data_needs().replay
        if replay is not None and (replay.sequences or replay.n_step != 1):
            raise ValueError(
                f"{type(module).__name__} sums rewards over several steps, which DurationDiscount cannot "
                "weigh. Set n_step=1, or use PPOModule."
            )
        self._gamma, self._is_replayed = module.gamma, replay is not None

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        if (batch["info", "duration"] < 0).any():
            raise ValueError("The env gave an info['duration'] below 0.")
        return batch.set(
            "duration_discount" if self._is_replayed else "discount", self._gamma ** batch["info", "duration"]
        )

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        if self._is_replayed:  # The stored discount, a field of saved replay, may be from an earlier gamma.
            batch["discount"] = self._gamma ** batch["info", "duration"] * ~batch["terminated"]
        return batch
