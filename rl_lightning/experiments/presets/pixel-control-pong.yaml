# Pixel control on random play of Pong, with a small CNN (needs the atari and offline extras)
# Its data: rl-lightning collect --env ALE/Pong-v5 --steps 2e4 --out data/pong
model:
  class_path: rl_lightning.PixelControlModule
  init_args:
    batch_size: 32
    encoder:
      class_path: rl_lightning.CNNEncoder
      init_args: {layers: [[8, 4, 4], [16, 4, 2], [16, 3, 2]], size: 32, layer_norm: true}
data:
  path: data/pong
  total_steps: 3000
