# The table of RL Baselines3 Zoo
grid:
  preset:
    - ppo-cartpole
    - ppo-acrobot
    - ppo-mountaincar
    - ppo-lunarlander
    - ppo-pendulum
    - a2c-cartpole
    - a2c-acrobot
    - a2c-mountaincar
    - a2c-lunarlander
    - a2c-pendulum
    - dqn-cartpole-50k
    - dqn-acrobot
    - dqn-mountaincar
    - dqn-lunarlander
    - sac-pendulum
    - td3-pendulum
    - ddpg-pendulum
    - recurrent-ppo-cartpole
settings:
  trainer.limit_val_batches: 0
seeds: 3
