# R2D1 on Pong, in 100M steps, asynchronous with the alternating sampler. Meant for a GPU, and not tuned
# Sequences, discount and epsilons follow Kapturowski et al. 2019, and the budget and batches rlpyt's "r2d1" config.
# It makes an update every 960 steps, and copies the target every 2,500 updates. Replay takes 7.5 GB when it is full.
model:
  class_path: rl_lightning.R2D1Module
  init_args:
    learning_rate: 1e-4
    optimizer_kwargs:
      eps: 0.001
    gamma: 0.997
    n_step: 5
    batch_size: 32
    recurrent: 512
    hidden_sizes: [512]
    sequence_length: 80
    burn_in: 40
    target_update_interval: 2400000  # In env steps.
    exploration_fraction: 0.01
    exploration_final_eps: 0.4
    exploration_spread: 7
    max_grad_norm: 80
data:
  env: ALE/Pong-v5
  env_kwargs:
    reward_clipping: false
    repeat_action_probability: 0
  sampler: alternating
  num_envs: 32
  rollout_steps: 40
  replay_ratio: 2.667  # rlpyt's 4 counts the burn-in too.
  warmup_steps: 100000
  total_steps: 1e8
trainer:
  callbacks:
    - class_path: rl_lightning.callbacks.AsyncThrottle
evaluation:
  max_episode_steps: 27000
