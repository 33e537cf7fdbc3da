# PPO on Dot among distractors, with convolutions that only ATC trains
# They give 16 numbers. Wide ones keep all of so small a picture even if they are random.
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
      class_path: rl_lightning.CNNEncoder
      init_args: {layers: [[16, 4, 4], [16, 6, 1]], size: 64}
    addons:
      - class_path: rl_lightning.ATC
        init_args: {stop_gradient: true, updates_per_step: "linear:0.1:0", batch_size: 64, delta: 1, shift: 1}
data:
  env: rl_lightning/Dot-v0
  env_kwargs: {distractors: 4}
  num_envs: 16
  rollout_steps: 32
  total_steps: 40000
