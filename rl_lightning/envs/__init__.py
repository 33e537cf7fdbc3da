"""Making and adapting envs. Importing this registers the small built-in tasks."""

import gymnasium

gymnasium.register("rl_lightning/Counter-v0", "rl_lightning.envs.tasks:Counter")
gymnasium.register("rl_lightning/Recall-v0", "rl_lightning.envs.tasks:Recall")
gymnasium.register("rl_lightning/PointGoal-v0", "rl_lightning.envs.tasks:Point")
gymnasium.register("rl_lightning/Dot-v0", "rl_lightning.envs.tasks:Dot")
gymnasium.register("rl_lightning/Maze-v0", "rl_lightning.envs.tasks:Maze")
gymnasium.register("rl_lightning/TicTacToe-v0", "rl_lightning.envs.tasks:TicTacToe")
gymnasium.register("rl_lightning/PointMass-v0", "rl_lightning.envs.tasks:PointMass")
