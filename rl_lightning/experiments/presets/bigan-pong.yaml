# BiGAN on random play of Pong at half size (needs the atari and offline extras)
# Its data: rl-lightning collect --env ALE/Pong-v5 --env_kwargs '{img_height: 42, img_width: 42}' --steps 2e4 --out data/small-pong
model:
  class_path: rl_lightning.BiGANModule
  init_args:
    batch_size: 16
    learning_rate: linear:1e-3:0
    latent_size: 32
    channels: 8
    input_noise: 0.06
data:
  path: data/small-pong
  total_steps: 6000
