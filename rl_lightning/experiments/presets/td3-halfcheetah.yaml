# TD3 on HalfCheetah-v5, in 200k steps (needs the mujoco extra)
model:
  class_path: rl_lightning.TD3Module
  init_args:
    learning_rate: 3e-4
    hidden_sizes: [256, 256]
data:
  env: HalfCheetah-v5
  warmup_steps: 10000
  total_steps: 200000
