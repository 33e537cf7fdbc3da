# R2D1 on POPGym's RepeatFirstEasy, in 60k steps (needs the popgym package)
# The LSTM is not shown its last action and reward, which would relay the first card.
model:
  class_path: rl_lightning.R2D1Module
  init_args:
    learning_rate: linear:3e-3:0
    gamma: 0.8
    n_step: 3
    recurrent: 32
    reads_past: false
    sequence_length: 8
    burn_in: 4
    normalize_rewards: true
data:
  env: popgym:popgym-RepeatFirstEasy-v0
  total_steps: 60000
evaluation:
  episodes: 100
