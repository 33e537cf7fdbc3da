# PPO with an exploration bonus on a lock of 40 states
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 1e-3
    n_epochs: 4
    batch_size: 256
    ent_coef: 0.02
    addons:
      - class_path: rl_lightning.RND
data:
  env: rl_lightning/Lock-v0
  num_envs: 32
  rollout_steps: 64
  total_steps: 300000
