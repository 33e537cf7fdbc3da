# PEARL on hidden goals, scored on held-out ones after two episodes
model:
  class_path: rl_lightning.PEARLModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    ent_coef: auto_0.1
    hidden_sizes: [64, 64]
    reward_scale: 5
    batch_size: 128
    tasks_per_batch: 8
data:
  env: rl_lightning/HiddenGoal-v0
  held_out: 10
  replay_ratio: 48
  total_steps: 100000
