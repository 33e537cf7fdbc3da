# A2C on CartPole-v1, in 300k steps
# With raw rewards the value loss swamps the clipped gradient, and a solved policy can come undone.
model:
  class_path: rl_lightning.A2CModule
  init_args:
    learning_rate: linear:1e-3:0
    normalize_rewards: true
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 16
  total_steps: 300000
