# The start of the curves of SAC and TD3
grid:
  preset: [sac-halfcheetah, td3-halfcheetah]
settings:
  evaluation.episodes: 5
  snapshot.replay: true
