# R2D1 on POPGym's RepeatPreviousEasy, in 40k steps (needs the popgym extra)
# No action changes what follows it, so a short horizon loses nothing.
model:
  class_path: rl_lightning.R2D1Module
  init_args:
    learning_rate: linear:5e-3:0
    gamma: 0.5
    n_step: 1
    batch_size: 64
    recurrent: 32
    reads_past: false
    sequence_length: 4
    burn_in: 4
    exploration_final_eps: 0.3
    normalize_rewards: true
data:
  env: popgym-RepeatPreviousEasy-v0
  total_steps: 40000
evaluation:
  episodes: 100
