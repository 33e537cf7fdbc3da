# PEARL on hidden goals, scored on held-out ones after two episodes
model:
  class_path: rl_lightning.PEARLModule
  init_args:
    learning_rate: linear:3e-3:0
    gamma: 0.7
    ent_coef: auto_0.5
    hidden_sizes: [64, 64]
    latent_size: 4
    reward_scale: 20
    batch_size: 128
    tasks_per_batch: 16
    context_size: 32
    recent_steps: 40
data:
  env: rl_lightning/HiddenGoal-v0
  held_out: 10
  replay_ratio: 24
  total_steps: 100000
