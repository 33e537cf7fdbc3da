# A2C with an LSTM on the built-in memory task, in 200k steps
model:
  class_path: rl_lightning.A2CModule
  init_args:
    recurrent: true
data:
  env: rl_lightning/Recall-v0
  num_envs: 8
  rollout_steps: 16
  total_steps: 200000
evaluation:
  episodes: 100
