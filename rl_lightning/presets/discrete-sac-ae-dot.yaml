# Discrete SAC on Dot among distractors, with an encoder that only an autoencoder trains
model:
  class_path: rl_lightning.DiscreteSACModule
  init_args:
    gamma: 0.9
    n_step: 1
    tau: 0.02
    encoder:
      class_path: rl_lightning.LatentEncoder
      init_args: {size: 16, channels: 8}
    addons:
      - class_path: rl_lightning.Autoencoder
        init_args: {stop_gradient: true, channels: 8}
data:
  env: rl_lightning/Dot-v0
  env_kwargs: {distractors: 2}
  total_steps: 12000
