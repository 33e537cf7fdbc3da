# DQN on CartPole-v1, in 200k steps
model:
  class_path: rl_lightning.DQNModule
  init_args:
    double: true
data:
  env: CartPole-v1
  total_steps: 200000
