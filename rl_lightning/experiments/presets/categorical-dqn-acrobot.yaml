# Categorical DQN on Acrobot-v1, in 120k steps
# Each step pays -1, so discounted returns lie between -100 and 0.
model:
  class_path: rl_lightning.CategoricalDQNModule
  init_args:
    learning_rate: linear:2e-3:0
    batch_size: 64
    v_min: -100
    v_max: 0
    target_update_interval: 250
    exploration_final_eps: 0.01
    normalize_observations: true
data:
  env: Acrobot-v1
  num_envs: 8
  warmup_steps: 1000
  total_steps: 120000
