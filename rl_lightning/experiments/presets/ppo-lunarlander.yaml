# PPO on LunarLander-v3, in 1M steps (needs the box2d extra)
# The settings start from those of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    gamma: 0.999
    gae_lambda: 0.98
    n_epochs: 4
    ent_coef: 0.01
    normalize_observations: true
    normalize_rewards: true
data:
  env: LunarLander-v3
  num_envs: 16
  rollout_steps: 256
  total_steps: 1000000
