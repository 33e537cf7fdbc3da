# Dreamer at its small size on Pendulum-v1, in 24k steps
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: linear:2e-3:5e-4
    gamma: 0.97
data:
  env: Pendulum-v1
  total_steps: 24000
