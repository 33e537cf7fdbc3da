# DQN on MountainCar-v0, in 120k steps
model:
  class_path: rl_lightning.DQNModule
  init_args:
    learning_rate: linear:1e-3:0
    batch_size: 128
    double: true
    hidden_sizes: [128, 128]
    target_update_interval: 250
    n_step: 3
    exploration_fraction: 0.2
    exploration_final_eps: 0.02
    normalize_observations: true
data:
  env: MountainCar-v0
  replay_ratio: 64
  warmup_steps: 1000
  total_steps: 120000
