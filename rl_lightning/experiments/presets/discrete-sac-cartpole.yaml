# Discrete SAC on CartPole-v1, in 60k steps
model:
  class_path: rl_lightning.DiscreteSACModule
  init_args:
    learning_rate: linear:1e-3:0
    hidden_sizes: [128, 128]
data:
  env: CartPole-v1
  total_steps: 60000
