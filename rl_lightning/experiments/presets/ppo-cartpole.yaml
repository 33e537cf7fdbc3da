# PPO on CartPole-v1, in 100k steps
# The settings are those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:1e-3:0
    clip_range: linear:0.2:0
    gamma: 0.98
    gae_lambda: 0.8
    n_epochs: 20
    batch_size: 256
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 32
  total_steps: 100000
