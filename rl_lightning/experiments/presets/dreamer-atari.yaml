# Dreamer at its usual size on Pong, for 400k frames. Meant for a GPU, and not tuned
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
  env: ALE/Pong-v5
  env_kwargs:
    img_height: 64
    img_width: 64
    grayscale: false
    stack_num: 1
    reward_clipping: false
    repeat_action_probability: 0
  num_envs: 1
  replay_ratio: 1024
  total_steps: 100000
evaluation:
  deterministic: false
