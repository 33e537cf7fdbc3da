# The attentive VAE on Dot with a random goal, which makes two objects
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{random_goal: true}' --steps 2e4 --out data/two-dots
model:
  class_path: rl_lightning.AttentiveVAEModule
  init_args:
    batch_size: 32
data:
  path: data/two-dots
  total_steps: 8000
