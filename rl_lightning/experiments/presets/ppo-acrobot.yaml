# PPO on Acrobot-v1, in 1M steps
# The settings start from those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: linear:1.5e-3:0
    gae_lambda: 0.94
    n_epochs: 8
    batch_size: 256
    ent_coef: 0.003
    normalize_observations: true
    normalize_rewards: true
data:
  env: Acrobot-v1
  num_envs: 16
  rollout_steps: 256
  total_steps: 1000000
