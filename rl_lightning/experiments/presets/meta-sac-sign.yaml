# One SAC for tasks that flip the action, told which task it is in
model:
  class_path: rl_lightning.SACModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    ent_coef: auto_0.1
    hidden_sizes: [64, 64]
data:
  env: rl_lightning/ActionSign-v0
  show_task: true
  replay_ratio: 64
  warmup_steps: 1000
  total_steps: 20000
