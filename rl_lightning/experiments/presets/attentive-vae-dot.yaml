# The attentive VAE on Dot with a random goal: two objects, and room for a third
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{random_goal: true}' --steps 2e4 --out data/two-dots
model:
  class_path: rl_lightning.AttentiveVAEModule
  init_args:
    objects: 3
    channels: 8
    hidden_sizes: [64]
    batch_size: 32
data:
  path: data/two-dots
  total_steps: 6000
