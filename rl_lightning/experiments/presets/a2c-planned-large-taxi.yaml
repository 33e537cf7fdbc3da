# A2C that picks subgoals for a breadth-first planner, on a Taxi map of 20 x 20 cells
model:
  class_path: rl_lightning.A2CModule
  init_args:
    learning_rate: 2e-3
    gae_lambda: 0.8
    ent_coef: 0.01
    normalize_advantage: true
    normalize_rewards: true
    addons:
      - class_path: rl_lightning.DurationDiscount
data:
  env: rl_lightning/PlannedLargeTaxi-v0
  num_envs: 16
  rollout_steps: 8
  total_steps: 12000
