# A2C on CartPole-v1, in 300k steps
model:
  class_path: rl_lightning.A2CModule
  init_args:
    learning_rate: linear:1e-3:0
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 16
  total_steps: 300000
