# Discrete SAC on Dot with random backgrounds, with an encoder that only an autoencoder trains
model:
  class_path: rl_lightning.DiscreteSACModule
  init_args:
    gamma: 0.9
    n_step: 1
    encoder:
      class_path: rl_lightning.LatentEncoder
      init_args: {size: 8, channels: 8}
    addons:
      - class_path: rl_lightning.Autoencoder
        init_args: {stop_gradient: true, channels: 8}
data:
  env: rl_lightning/Dot-v0
  env_kwargs: {random_background: true}
  total_steps: 12000
