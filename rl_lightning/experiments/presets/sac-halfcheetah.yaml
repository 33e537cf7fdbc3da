# SAC on HalfCheetah-v5, in 1M steps (needs the mujoco extra)
model:
  class_path: rl_lightning.SACModule
data:
  env: HalfCheetah-v5
  warmup_steps: 10000
  total_steps: 1000000
  steps_per_epoch: 50000
