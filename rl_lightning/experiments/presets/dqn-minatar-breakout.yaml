# DQN on MinAtar's Breakout, in 500k frames (needs the minatar extra)
model:
  class_path: rl_lightning.DQNModule
  init_args:
    learning_rate: 0.00025
    n_step: 3
    double: true
    exploration_fraction: 0.2
    exploration_final_eps: 0.01
data:
  env: MinAtar/Breakout-v1
  total_steps: 500000
  steps_per_epoch: 50000
  replay_capacity: 100000
  warmup_steps: 5000
