# Dreamer on dm_control from state, for 200k frames (needs the dmc extra)
# For walker-walk, add --data.env dm_control/walker-walk-v0. A CPU imagines few steps, so the noise of the latents
# drowns the actor's gradient. Few latents, a short horizon and a low lambda keep that noise down.
model:
  class_path: rl_lightning.DreamerModule
  init_args:
    learning_rate: linear:6e-4:3e-5
    gamma: 0.985
    gae_lambda: 0.8
    ent_coef: 5e-4
    batch_size: 16
    sequence_length: 15
    horizon: 5
    latents: 20
    classes: 4
    n_bins: 63
    free_nats: 2
    representation_coef: 0.05
    normalize_observations: true
data:
  env: dm_control/cartpole-swingup-v0
  env_kwargs:
    action_repeat: 2
  num_envs: 8
  replay_ratio: 200
  total_steps: 100000
