# Dreamer at a small size on dm_control from state, in 200k frames. Also for walker-walk
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: linear:2e-3:3e-4
    gamma: 0.985
    batch_size: 8
    sequence_length: 15
    horizon: 8
    latents: 16
    classes: 4
    n_bins: 63
data:
  env: dm_control/cartpole-swingup-v0
  env_kwargs:
    action_repeat: 2
  num_envs: 8
  replay_ratio: 12
  total_steps: 100000
