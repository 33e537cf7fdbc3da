# PPO with IMPALA's encoder on 200 levels of Procgen's CoinRun, scored on all levels. Meant for a GPU
# The settings are those of Cobbe et al. 2020 for easy games. It needs the envpool extra and Qt 5.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 5e-4
    gamma: 0.999
    n_epochs: 3
    batch_size: 2048
    ent_coef: 0.01
    normalize_rewards: true
    encoder: rl_lightning.ImpalaEncoder
data:
  env: envpool/CoinrunEasy-v0
  env_kwargs: {num_levels: 200}
  num_envs: 64
  rollout_steps: 256
  total_steps: 25000000
  steps_per_epoch: 500000
evaluation:
  deterministic: false
  env_kwargs: {num_levels: 0}
