# R2D1 on the built-in memory task, asked up to 40 steps after the cue, in 60k steps
# The LSTM is not shown its last action and reward, which would relay the cue.
model:
  class_path: rl_lightning.R2D1Module
  init_args:
    learning_rate: linear:1e-3:0
    gamma: 0.8
    n_step: 3
    recurrent: 32
    reads_past: false
    sequence_length: 8
    burn_in: 8
data:
  env: rl_lightning/Recall-v0
  env_kwargs:
    delay: [2, 5, 12, 24, 40]
  total_steps: 60000
evaluation:
  episodes: 100
