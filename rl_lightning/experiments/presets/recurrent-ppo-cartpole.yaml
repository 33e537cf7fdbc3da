# Recurrent PPO on CartPole without velocities, in 100k steps
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:2e-3:0
    gamma: 0.99
    gae_lambda: 0.97
    n_epochs: 6
    batch_size: 128
    ent_coef: 0.01
    vf_coef: 2
    recurrent: 64
    hidden_sizes: [64]
    normalize_observations: true
    normalize_rewards: true
data:
  env: rl_lightning/CartPoleNoVelocity-v0
  num_envs: 16
  rollout_steps: 16
  total_steps: 100000
