# The option-critic on Recall, with no memory but the option that is under way
model:
  class_path: rl_lightning.OptionCriticModule
  init_args:
    deliberation_cost: 0.05
    option_epsilon: 0.3
    ent_coef: 0
    compiled: true
data:
  env: rl_lightning/Recall-v0
  num_envs: 64
  rollout_steps: 9
  total_steps: 150000
