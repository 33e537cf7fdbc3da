# State marginal matching in a cross-shaped maze
model:
  class_path: rl_lightning.SMMModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.95
    hidden_sizes: [64, 64]
    density: histogram
    n_skills: 1
    batch_size: 128
    tau: 0.02
data:
  env: rl_lightning/Cross-v0
  rollout_steps: 5
  total_steps: 30000
