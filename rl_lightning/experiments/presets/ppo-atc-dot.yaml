# PPO on Dot among distractors, with an encoder that only ATC trains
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
      init_args: {size: 16, channels: 8}
    addons:
      - class_path: rl_lightning.ATC
        init_args: {stop_gradient: true, updates_per_step: "linear:0.1:0", batch_size: 64, delta: 1, shift: 1}
data:
  env: rl_lightning/Dot-v0
  env_kwargs: {distractors: 4}
  num_envs: 16
  rollout_steps: 32
  total_steps: 40000
