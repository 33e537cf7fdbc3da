# SAC with hindsight on FetchReach, in 20k steps (needs the envpool extra)
# The settings start from those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.SACModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.95
    hidden_sizes: [64, 64]
    normalize_observations: true
data:
  env: envpool/FetchReach-v4
  hindsight: true
  warmup_steps: 1000
  total_steps: 20000
evaluation:
  episodes: 100
