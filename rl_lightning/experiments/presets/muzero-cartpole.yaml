# MuZero on CartPole-v1, in 60k steps
model:
  class_path: rl_lightning.MuZeroModule
  init_args:
    learning_rate: linear:1e-3:1e-4
data:
  env: CartPole-v1
  total_steps: 60000
