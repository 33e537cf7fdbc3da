# PPO on Dot with colour jitter, scored on backgrounds that it has not seen
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    n_epochs: 4
    batch_size: 128
    ent_coef: 0.01
    hidden_sizes: [64]
    encoder:
      class_path: rl_lightning.LatentEncoder
      init_args: {size: 32, channels: 8}
    addons:
      - class_path: rl_lightning.Augmentation
        init_args: {shift: 1, color: 0.4}
data:
  env: rl_lightning/Dot-v0
  num_envs: 16
  rollout_steps: 32
  total_steps: 40000
evaluation:
  env_kwargs: {random_background: true}
