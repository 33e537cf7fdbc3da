# CPC on a drifting dot among distractors
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{distractors: 4, drifts: true}' --steps 2e4 --out data/drifting-dot
model:
  class_path: rl_lightning.CPCModule
  init_args:
    latent_size: 16
    channels: 8
data:
  path: data/drifting-dot
  total_steps: 3000
