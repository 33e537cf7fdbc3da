# A dynamics model of points of many masses, from random pushes
# Its data: rl-lightning collect --env rl_lightning/PointMass-v0 --env_kwargs '{mass_ratio: 2, shows_mass: true}' --steps 2e4 --out data/masses
model:
  class_path: rl_lightning.DynamicsModule
  init_args:
    learning_rate: linear:3e-3:0
data:
  path: data/masses
  total_steps: 4000
