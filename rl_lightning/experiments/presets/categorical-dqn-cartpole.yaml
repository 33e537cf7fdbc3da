# Categorical DQN on CartPole-v1, in 100k steps
model:
  class_path: rl_lightning.CategoricalDQNModule
  init_args:
    learning_rate: 0.001
    target_update_interval: 500
data:
  env: CartPole-v1
  total_steps: 100000
