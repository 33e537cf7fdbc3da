# Recurrent PPO on the tiger problem. Add --data.env_kwargs.path FILE.pomdp for another
# With less entropy it learns never to open a door, before it learns when to.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    gae_lambda: 0.7
    n_epochs: 4
    batch_size: 640
    ent_coef: 0.3
    recurrent: 32
    normalize_rewards: true
data:
  env: rl_lightning/POMDP-v0
  num_envs: 128
  rollout_steps: 20
  total_steps: 400000
