# The first SAC, with a network for V, on Pendulum-v1 in 20k steps
model:
  class_path: rl_lightning.SACVModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.98
    hidden_sizes: [64, 64]
data:
  env: Pendulum-v1
  total_steps: 20000
