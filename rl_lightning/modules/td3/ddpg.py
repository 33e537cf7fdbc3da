"""Deep deterministic policy gradient (Lillicrap et al. 2016, arXiv:1509.02971)."""

from typing import Any

from rl_lightning.core.checks import Count
from rl_lightning.modules.td3.module import TD3Module


class DDPGModule(TD3Module):
    """TD3 without its three additions: one critic, no delay, no smoothing. It takes TD3's arguments."""

    def __init__(
        self,
        *,
        n_critics: Count = 1,
        policy_delay: Count = 1,
        target_policy_noise: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            n_critics=n_critics,
            policy_delay=policy_delay,
            target_policy_noise=target_policy_noise,
            **settings,
        )
