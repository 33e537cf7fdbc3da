# Dreamer on Pendulum-v1, in 24k steps
# Few episodes start at rest near the bottom, where a policy can stall on constant torque. The long warm-up is for those.
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: linear:2e-3:2e-4
    gamma: 0.985
    gae_lambda: 0.9
    batch_size: 16
    horizon: 8
    latents: 20
    classes: 4
    n_bins: 63
    free_nats: 2
    representation_coef: 0.05
    normalize_observations: true
data:
  env: Pendulum-v1
  warmup_steps: 4000
  replay_ratio: 64
  total_steps: 24000
