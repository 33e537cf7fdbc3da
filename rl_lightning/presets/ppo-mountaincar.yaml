# PPO on MountainCar-v0, in 1M steps
# The settings start from those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    gae_lambda: 0.98
    n_epochs: 4
    normalize_observations: true
    normalize_rewards: true
data:
  env: MountainCar-v0
  num_envs: 16
  rollout_steps: 16
  total_steps: 1000000
