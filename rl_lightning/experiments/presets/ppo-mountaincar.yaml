# PPO on MountainCar-v0, in 600k steps
# The settings start from those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:2e-3:0
    gae_lambda: 0.98
    n_epochs: 8
    batch_size: 256
    ent_coef: 0.01
    normalize_observations: true
    normalize_rewards: true
data:
  env: MountainCar-v0
  num_envs: 16
  rollout_steps: 64
  total_steps: 600000
