# BiGAN on Dot with a random background
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{random_background: true}' --steps 2e4 --out data/coloured-dot
model:
  class_path: rl_lightning.BiGANModule
  init_args:
    latent_size: 4
    channels: 8
    learning_rate: linear:3e-4:0  # At a constant rate the two players circle, and never settle.
    batch_size: 32
    input_noise: 0.3
data:
  path: data/coloured-dot
  total_steps: 5000
