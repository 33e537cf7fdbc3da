# DQN on CartPole-v1, in 50k steps
model:
  class_path: rl_lightning.DQNModule
  init_args:
    learning_rate: linear:1e-3:0
    batch_size: 128
    double: true
    hidden_sizes: [128, 128]
    target_update_interval: 250
    exploration_fraction: 0.16
data:
  env: CartPole-v1
  replay_ratio: 64
  warmup_steps: 1000
  total_steps: 50000
