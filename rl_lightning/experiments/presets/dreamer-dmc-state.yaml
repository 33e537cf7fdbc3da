# Dreamer on dm_control from state, for 200k frames and 26k updates. Not tuned
# For walker-walk, add --data.env dm_control/walker-walk-v0. Widths and latents are DreamerV3's smallest.
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: linear:1e-3:2e-4
    gamma: 0.99
    batch_size: 16
    sequence_length: 15
    horizon: 15
    memory_size: 128
    latents: 32
    classes: 4
data:
  env: dm_control/cartpole-swingup-v0
  env_kwargs:
    action_repeat: 2
  num_envs: 4
  replay_ratio: 64
  total_steps: 100000
