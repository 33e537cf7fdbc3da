# PPO that keeps the cost of a hazardous short cut to 2 an episode
model:
  class_path: rl_lightning.ConstrainedPPOModule
  init_args:
    learning_rate: linear:7e-4:0
    gamma: 0.95
    ent_coef: 0.005
    batch_size: 120
    n_epochs: 4
    cost_limit: 2
    pid_gains: [0.2, 0.005, 0.1]
    pid_smoothing: 0.8
data:
  env: rl_lightning/Hazard-v0
  num_envs: 16
  rollout_steps: 30
  total_steps: 150000
evaluation:
  deterministic: false
