# TD3 with hindsight on the built-in task of sparse goals, in 10k steps
model:
  class_path: rl_lightning.TD3Module
  init_args:
    gamma: 0.95
    batch_size: 128
    hidden_sizes: [64, 64]
    exploration_noise: 0.2
data:
  env: rl_lightning/PointGoal-v0
  total_steps: 10000
  warmup_steps: 1000
  hindsight: true
evaluation:
  episodes: 100
