# Dreamer at its usual size on walker-walk from pixels, for 1M frames. Meant for a GPU, and not tuned
# Sizes, batches and the replay ratio follow the small model of Hafner et al. 2023.
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: 1e-4
    gamma: 0.997
    batch_size: 16
    sequence_length: 64
    horizon: 15
    memory_size: 512
    latents: 32
    classes: 32
    hidden_sizes: [512, 512]
    channels: 32
    n_bins: 255
    max_grad_norm: 1000
data:
  env: dm_control/walker-walk-v0
  env_kwargs:
    pixels: true
    image_size: 64
    frames: 1
    action_repeat: 2
  num_envs: 4
  replay_ratio: 512
  total_steps: 500000
