# PPO that reads a classifier's belief about its opponent
# Only the last move counts. Standardised or traced back, the advantages of the others would drown it in noise.
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 1e-3
    n_epochs: 4
    gae_lambda: 0
    normalize_advantage: false
    ent_coef: 0.001
    batch_size: 256
    addons:
      - class_path: rl_lightning.StateInference
        init_args: {classes: 3, recurrent: 32}
data:
  env: rl_lightning/Opponent-v0
  env_kwargs: {rounds: 48}
  num_envs: 64
  rollout_steps: 16
  total_steps: 150000
