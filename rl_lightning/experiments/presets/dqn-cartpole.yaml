# Double DQN on CartPole-v1, in 200k steps
# At a constant learning rate, a solved policy can come undone.
model:
  class_path: rl_lightning.DQNModule
  init_args:
    learning_rate: linear:1e-3:0
    double: true
data:
  env: CartPole-v1
  total_steps: 200000
