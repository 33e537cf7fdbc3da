# DQN on MountainCar-v0, in 120k steps
# The settings start from those of RL Baselines3 Zoo.
# With updates every few steps the greedy action dithers, and the car may never swing up to the flag.
model:
  class_path: rl_lightning.DQNModule
  init_args:
    learning_rate: linear:4e-3:0
    gamma: 0.98
    batch_size: 128
    double: true
    hidden_sizes: [64, 64]
    target_update_interval: 600
    n_step: 3
    exploration_fraction: 0.2
    exploration_final_eps: 0.07
    normalize_observations: true
data:
  env: MountainCar-v0
  rollout_steps: 32
  replay_capacity: 10000
  replay_ratio: 64
  warmup_steps: 1000
  total_steps: 120000
