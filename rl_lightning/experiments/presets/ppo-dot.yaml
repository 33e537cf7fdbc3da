# PPO on Dot among distractors. Add --model.encoder RUN for a pretrained encoder
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 1e-3
    gamma: 0.9
    n_epochs: 4
    batch_size: 128
    ent_coef: 0.01
    hidden_sizes: [64]
data:
  env: rl_lightning/Dot-v0
  env_kwargs: {distractors: 4}
  num_envs: 16
  rollout_steps: 32
  total_steps: 30000
