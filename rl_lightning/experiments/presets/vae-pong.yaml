# A VAE on random play of Pong (needs the atari and offline extras)
# Its data: rl-lightning collect --env ALE/Pong-v5 --steps 2e4 --out data/pong
model:
  class_path: rl_lightning.VAEModule
  init_args:
    latent_size: 32
    channels: 4
    batch_size: 32
    kl_coef: 0.02
data:
  path: data/pong
  total_steps: 1500
