# PPO on the latent of a two-view VAE, whose first 9 dimensions ignore colour
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 2e-3
    gamma: 0.9
    n_epochs: 4
    batch_size: 64
    ent_coef: 0.01
    hidden_sizes: [64]
    encoder:
      class_path: rl_lightning.LatentEncoder
      init_args: {size: 12, channels: 8}
    addons:
      - class_path: rl_lightning.TwoViewVAE
        init_args: {tied: 9, tie_coef: 3, kl_coef: 0.02, channels: 8}
data:
  env: rl_lightning/Dot-v0
  env_kwargs: {random_background: true}
  num_envs: 16
  rollout_steps: 32
  total_steps: 80000
