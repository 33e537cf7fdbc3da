"""Making and adapting envs. Importing this registers the small built-in tasks."""

import gymnasium

gymnasium.register("rl_lightning/Counter-v0", "rl_lightning.envs.tasks:Counter")
gymnasium.register("rl_lightning/Recall-v0", "rl_lightning.envs.tasks:Recall")
gymnasium.register("rl_lightning/PointGoal-v0", "rl_lightning.envs.tasks:Point")
gymnasium.register("rl_lightning/Dot-v0", "rl_lightning.envs.tasks:Dot")
gymnasium.register("rl_lightning/Maze-v0", "rl_lightning.envs.tasks:Maze")
gymnasium.register("rl_lightning/TicTacToe-v0", "rl_lightning.envs.tasks:TicTacToe")
gymnasium.register("rl_lightning/PointMass-v0", "rl_lightning.envs.tasks:PointMass")
gymnasium.register("rl_lightning/Plane-v0", "rl_lightning.envs.tasks:Plane")
gymnasium.register("rl_lightning/Hazard-v0", "rl_lightning.envs.tasks:Hazard")
gymnasium.register("rl_lightning/Cross-v0", "rl_lightning.envs.tasks:Cross")
gymnasium.register("rl_lightning/HiddenGoal-v0", "rl_lightning.envs.tasks:HiddenGoal")
gymnasium.register("rl_lightning/ActionSign-v0", "rl_lightning.envs.tasks:ActionSign")
gymnasium.register(
    "rl_lightning/HalfCheetahVel-v0", "rl_lightning.envs.suites.cheetah:HalfCheetahVel", max_episode_steps=200
)
gymnasium.register("rl_lightning/Lock-v0", "rl_lightning.envs.tasks:Lock")
gymnasium.register("rl_lightning/FourRooms-v0", "rl_lightning.envs.tasks:FourRooms")
gymnasium.register("rl_lightning/Features-v0", "rl_lightning.envs.tasks:Features")
gymnasium.register("rl_lightning/Opponent-v0", "rl_lightning.envs.tasks:Opponent")
gymnasium.register("rl_lightning/PlannedTaxi-v0", "rl_lightning.envs.tasks.taxi:planned_taxi")
gymnasium.register("rl_lightning/LargeTaxi-v0", "rl_lightning.envs.tasks.large_taxi:LargeTaxi")
gymnasium.register("rl_lightning/PlannedLargeTaxi-v0", "rl_lightning.envs.tasks.large_taxi:planned")
gymnasium.register("rl_lightning/POMDP-v0", vector_entry_point="rl_lightning.envs.pomdp.env:POMDP")
gymnasium.register("rl_lightning/CartPoleNoVelocity-v0", "rl_lightning.envs.tasks.probes:blind_cart_pole")

for _name in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d"):
    gymnasium.register(
        f"rl_lightning/Safety{_name}Velocity-v1",
        "rl_lightning.envs.suites.safe_velocity:make",
        max_episode_steps=1000,
        kwargs={"body": _name},
    )

for _name, _limit in {"CartPole": 500, "Pendulum": 200, "Acrobot": 500, "MountainCar": 200}.items():
    # The limit is the registration's alone, so that `max_episode_steps=` can raise it too.
    gymnasium.register(
        f"rl_lightning/Tensor{_name}-v0",
        f"rl_lightning.envs.tensors.classic:{_name}",
        max_episode_steps=_limit,
        kwargs={"max_episode_steps": None},
    )
