# TD3 on Pendulum-v1, in 20k steps
model:
  class_path: rl_lightning.TD3Module
  init_args:
    gamma: 0.98
    hidden_sizes: [128, 128]
data:
  env: Pendulum-v1
  total_steps: 20000
  warmup_steps: 1000
