# An inverse model on random play of Dot among distractors, with no walls to hide an action
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{distractors: 4, wraps: true}' --steps 2e4 --out data/wrapping-dot
model:
  class_path: rl_lightning.InverseModelModule
  init_args:
    latent_size: 32
    channels: 8
data:
  path: data/wrapping-dot
  total_steps: 4000
