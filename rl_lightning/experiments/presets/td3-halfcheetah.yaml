# TD3 on HalfCheetah-v5, in 1M steps (needs the mujoco extra)
# The settings are CleanRL's.
model:
  class_path: rl_lightning.TD3Module
  init_args:
    learning_rate: 3e-4
    hidden_sizes: [256, 256]
data:
  env: HalfCheetah-v5
  warmup_steps: 25000
  total_steps: 1000000
  steps_per_epoch: 50000
