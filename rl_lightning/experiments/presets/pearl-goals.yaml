# PEARL on hidden goals, scored on held-out ones after two episodes
model:
  class_path: rl_lightning.PEARLModule
  init_args:
    learning_rate: linear:2e-3:0
    gamma: 0.7
    ent_coef: auto_0.1
    hidden_sizes: [128, 128]
    latent_size: 8
    reward_scale: 5
    batch_size: 128
    tasks_per_batch: 8
data:
  env: rl_lightning/HiddenGoal-v0
  held_out: 10
  replay_ratio: 48
  total_steps: 100000
