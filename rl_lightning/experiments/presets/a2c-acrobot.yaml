# A2C on Acrobot-v1, in 500k steps
model:
  class_path: rl_lightning.A2CModule
  init_args:
    learning_rate: linear:1e-3:0
    normalize_observations: true
    normalize_rewards: true
data:
  env: Acrobot-v1
  num_envs: 16
  rollout_steps: 8
  total_steps: 500000
