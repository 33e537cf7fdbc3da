"""What every side of a comparison has to do."""

from typing import NamedTuple


class Work(NamedTuple):
    algorithm: str
    env: str
    num_envs: int
    rollout_steps: int
    """Steps of each env between two rounds of learning."""
    hidden_sizes: list[int]
    settings: dict
    """Those that all three libraries name alike."""
    start_up: int
    """The env steps that a rate leaves out."""
    our_steps: int
    peer_steps: int

    @property
    def collection(self):
        return self.num_envs * self.rollout_steps


WARMUP_STEPS = 100  # Of random actions, for the off-policy algorithms.
_PPO = (8, 256, [64, 64], {"batch_size": 64, "n_epochs": 10}, 4096, 204_800, 24_576)
_DQN = {"batch_size": 64, "learning_rate": 1e-4, "target_update_interval": 1000}
_TENSOR_CARTPOLE = "rl_lightning/TensorCartPole-v0"
WORK = {
    "ppo-cartpole": Work("PPO", "CartPole-v1", *_PPO),
    "ppo-cheetah": Work("PPO", "HalfCheetah-v5", *_PPO),
    "ppo-pong": Work(
        "PPO", "ALE/Pong-v5", 8, 128, [], {"batch_size": 256, "n_epochs": 4}, 2048, 12_288, 8192
    ),
    "tensor-narrow": Work("PPO", _TENSOR_CARTPOLE, *_PPO[:-2], 614_400, 307_200),
    "tensor-wide": Work(
        "PPO", _TENSOR_CARTPOLE, 1024, 32, [64, 64], {"batch_size": 2048, "n_epochs": 4}, 2**16, 2**22, 2**21
    ),
    "dqn-cartpole": Work("DQN", "CartPole-v1", 1, 4, [64, 64], _DQN, 2048, 100_000, 24_000),
    "sac-pendulum": Work("SAC", "Pendulum-v1", 1, 1, [256, 256], {"batch_size": 256}, 256, 4000, 1500),
}
