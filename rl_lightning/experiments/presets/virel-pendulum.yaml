# VIREL on Pendulum-v1 in 20k steps, exploring by its Bellman residual
model:
  class_path: rl_lightning.VIRELModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.98
    hidden_sizes: [64, 64]
    residual_scale: 0.05
data:
  env: Pendulum-v1
  total_steps: 20000
