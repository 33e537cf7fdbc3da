# A2C on LunarLander-v3, in 200k steps (needs the box2d extra)
model:
  class_path: rl_lightning.A2CModule
  init_args:
    learning_rate: linear:8.3e-4:0
    gamma: 0.995
data:
  env: LunarLander-v3
  num_envs: 8
  rollout_steps: 5
  total_steps: 200000
