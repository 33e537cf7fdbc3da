# PPO that keeps the cost of a hazardous short cut to 2 an episode
model:
  class_path: rl_lightning.ConstrainedPPOModule
  init_args:
    learning_rate: linear:5e-4:0
    gamma: 0.95
    ent_coef: 0.02
    cost_limit: 2
data:
  env: rl_lightning/Hazard-v0
  total_steps: 300000
evaluation:
  deterministic: false
