# BEAR on a point mass, from the play of a half-trained agent
# Its data: rl-lightning collect RUN --steps 1e4 --out data/point
model:
  class_path: rl_lightning.BEARModule
  init_args:
    gamma: 0.95
    hidden_sizes: [64, 64]
data:
  path: data/point
  total_steps: 8000
