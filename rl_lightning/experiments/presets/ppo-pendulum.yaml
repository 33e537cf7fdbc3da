# PPO on Pendulum-v1, in 100k steps
# The settings start from those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:1e-3:0
    gamma: 0.9
    normalize_rewards: true
data:
  env: Pendulum-v1
  num_envs: 4
  rollout_steps: 512
  total_steps: 100000
