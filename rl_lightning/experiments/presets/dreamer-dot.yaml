# Dreamer at its small size on the built-in pixel task, in 8k steps
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    gamma: 0.9
    ent_coef: 0.01
    horizon: 6
    sequence_length: 8
    batch_size: 16
    latents: 16
    n_bins: 63
data:
  env: rl_lightning/Dot-v0
  warmup_steps: 2000
  total_steps: 8000
