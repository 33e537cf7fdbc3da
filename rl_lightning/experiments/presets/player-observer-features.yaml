# An observer learns which one of four features is worth its cost
model:
  class_path: rl_lightning.PlayerObserverModule
  init_args:
    gamma: 0.5
data:
  env: rl_lightning/Features-v0
  total_steps: 50000
