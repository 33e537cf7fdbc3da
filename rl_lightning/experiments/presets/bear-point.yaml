# BEAR on a point mass, from random pushes
# Its data: rl-lightning collect --env rl_lightning/PointMass-v0 --steps 1e4 --out data/point
model:
  class_path: rl_lightning.BEARModule
  init_args:
    gamma: 0.95
    hidden_sizes: [64, 64]
    warm_start_updates: 2000
data:
  path: data/point
  total_steps: 20000
