# PPO with an LSTM on the built-in memory task, in 100k steps
model:
  class_path: rl_lightning.PPOModule
  init_args:
    recurrent: true
    learning_rate: 0.001
    n_epochs: 4
    batch_size: 256
data:
  env: rl_lightning/Recall-v0
  num_envs: 32
  rollout_steps: 32
  total_steps: 100000
evaluation:
  episodes: 100
