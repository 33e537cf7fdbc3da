# Dreamer at its usual size on Pong, for 400k frames. Meant for a GPU, and not tuned
# Batches, rates and the replay ratio follow DreamerV3's release of 2024, which makes 25k updates here.
# Its networks have 200M weights, and these are far smaller.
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
    classes: 32
    hidden_sizes: [512, 512, 512]
    channels: 32
    n_bins: 255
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
  warmup_steps: 1024
  replay_ratio: 256
  total_steps: 100000
evaluation:
  deterministic: false
