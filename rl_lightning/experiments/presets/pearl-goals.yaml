# PEARL on hidden goals, scored on held-out ones after two episodes
model:
  class_path: rl_lightning.PEARLModule
  init_args:
    learning_rate: linear:3e-3:0
    gamma: 0.5
    ent_coef: auto_1
    target_entropy: 0.2
    tau: 0.02
    hidden_sizes: [64, 64]
    latent_size: 8
    reward_scale: 30
    batch_size: 128
    tasks_per_batch: 8
    context_size: 40
    recent_steps: 40
    normalize_observations: true
    normalize_context_rewards: true
data:
  env: rl_lightning/HiddenGoal-v0
  held_out: 10
  rollout_steps: 10
  replay_ratio: 32
  total_steps: 120000
