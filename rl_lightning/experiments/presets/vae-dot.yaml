# A VAE on random play of Dot among distractors
# Its data: rl-lightning collect --env rl_lightning/Dot-v0 --env_kwargs '{distractors: 4}' --steps 2e4 --out data/dot
model:
  class_path: rl_lightning.VAEModule
  init_args:
    learning_rate: 3e-3
    kl_coef: 0.02
    channels: 8
data:
  path: data/dot
  total_steps: 3000
