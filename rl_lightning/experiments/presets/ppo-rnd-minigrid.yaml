# PPO with an exploration bonus on MiniGrid's locked door and key (needs the minigrid extra)
model:
  class_path: rl_lightning.PPOModule
  init_args:
    learning_rate: 1e-3
    n_epochs: 4
    batch_size: 256
    ent_coef: 0.01
    addons:
      - class_path: rl_lightning.RND
        init_args:
          coef: 0.5
data:
  env: MiniGrid-DoorKey-8x8-v0
  num_envs: 16
  rollout_steps: 64
  total_steps: 120000
