"""Asynchronous training."""

from rl_lightning.training.lightning_package import pl


class AsyncThrottle(pl.Callback):
    """Workers sample while the learner trains, and whichever side runs ahead waits for the other.

    With replay, the replay ratio is therefore met exactly, however slow either side is. With PPO or A2C, the
    next rollout is collected while the learner trains on the last one.

    It logs `async/policy_lag`, in updates, and the shares of time for which each side waits.
    """

    def collections_ahead(self, uses_replay: bool) -> int:
        """With replay a second one hides the hand-over. Without it, every rollout of lag costs learning."""
        return 2 if uses_replay else 1
