# Dreamer at its usual size on walker-walk from pixels, for 1M frames. Meant for a GPU, and not tuned
# Batches, rates and the replay ratio follow DreamerV3's release of 2024, which makes 250k updates here.
# So do the MLPs and latents of its 12M model. Our dense GRU of 512 stands for its 8 blocks of 256.
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: 4e-5
    optimizer_kwargs:
      warmup_updates: 1000
    gamma: 0.997
    batch_size: 16
    sequence_length: 64
    horizon: 15
    memory_size: 512
    latents: 32
    classes: 16
    hidden_sizes: [256, 256, 256]
    channels: 16
    n_bins: 255
data:
  env: dm_control/walker-walk-v0
  env_kwargs:
    pixels: true
    image_size: 64
    frames: 1
    action_repeat: 2
  num_envs: 16
  warmup_steps: 1024
  replay_ratio: 512
  total_steps: 500000
