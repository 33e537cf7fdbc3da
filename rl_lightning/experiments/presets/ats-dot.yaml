# ATS on random play of Dot among distractors
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{distractors: 4}' --steps 2e4 --out data/dot
model:
  class_path: rl_lightning.ATSModule
  init_args:
    latent_size: 16
    channels: 8
    delta: 1
    shift: 1
data:
  path: data/dot
  total_steps: 3000
