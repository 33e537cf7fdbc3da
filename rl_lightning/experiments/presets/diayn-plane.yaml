# Four skills on an empty plane, with no reward
model:
  class_path: rl_lightning.DIAYNModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    hidden_sizes: [64, 64]
data:
  env: rl_lightning/Plane-v0
  total_steps: 20000
