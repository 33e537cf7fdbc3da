"""The built-in tasks."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl_lightning import MacroSteps
from rl_lightning.envs.tasks import Counter, Dot, Maze, TicTacToe
from rl_lightning.envs.tasks.taxi import planned_taxi
from tests.support.losses import TWO


@pytest.mark.parametrize("name", ["Dot", "Maze"])
def test_gymnasium_accepts_it(name):
    env = gymnasium.make(f"rl_lightning/{name}-v0", render_mode="rgb_array").unwrapped
    check_env(env)
    assert env.render().std() > 0


def test_the_dot_moves_stops_at_the_edge_and_is_paid_on_the_goal():
    def cell(picture, colour):
        return np.argwhere(picture[::4, ::4, colour])[0]

    env, returns = Dot(random_goal=True), []
    for seed in range(300):
        picture, _ = env.reset(seed=seed)
        distance, rewards, is_over = np.abs(cell(picture, 1) - cell(picture, 0)).sum(), [], False
        while not is_over:
            down, across = cell(picture, 1) - cell(picture, 0)
            picture, reward, _, is_over, _ = env.step(
                [down < 0, across > 0, down > 0, across < 0, 1].index(1)
            )
            rewards.append(reward)
        assert rewards == [step + 1 >= distance for step in range(24)]
        returns.append(sum(rewards))
    assert np.mean(returns) == pytest.approx(21.1, abs=0.3)
    for action in [0] * 6 + [3] * 6:
        picture, *_ = env.step(action)
    assert cell(picture, 0).tolist() == [0, 0]


def test_the_dots_variants():
    env = Dot(distractors=5, random_background=True, drifts=True)
    backgrounds, velocities = set(), set()
    for seed in range(20):
        before, start = env.reset(seed=seed)
        after, *_, info = env.step(seed % 5)
        assert info["place"] == tuple(np.add(start["place"], info["velocity"]) % 6)
        assert np.argwhere(after[::4, ::4, 0] == 255).tolist() == [list(info["place"])]
        assert 0 < (after[::4, ::4, 2] > 127).sum() <= 5 and (before[..., 2] != after[..., 2]).any()
        assert (after == info["background"]).all(-1).mean() >= 29 / 36
        backgrounds.add(tuple(info["background"]))
        velocities.add(info["velocity"])
    assert (len(backgrounds), len(velocities)) == (20, 4)


def test_the_mazes_view_slides_unless_a_wall_is_in_the_way():
    env, moved = Maze(length=200), set()
    view, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=200):
        before, (view, *_) = np.rot90(view, action), env.step(action)  # The move is now upwards.
        moved.add(is_free := not before[1, 2])
        after = np.rot90(view, action)
        assert np.array_equal(after[1:], before[:-1]) if is_free else np.array_equal(after, before)
    assert moved == {True, False}
    with pytest.raises(ValueError, match="odd"):
        Maze(view=4)


def test_self_play_shows_and_pays_the_player_to_move():
    env = TicTacToe()
    env.reset(seed=0)
    steps = [env.step(cell) for cell in (0, 3, 1, 4, 2)]
    board, *_, info = steps[2]
    assert board[..., 0].ravel().nonzero()[0].tolist() == [3]
    assert board[..., 1].ravel().nonzero()[0].tolist() == [0, 1]
    assert info["action_mask"].tolist() == [0, 0, 1, 0, 1, 1, 1, 1, 1]
    assert [step[1:3] for step in steps] == [(0, False)] * 4 + [(1, True)]
    assert env.render().shape == (96, 96, 3)
    with pytest.raises(ValueError, match="taken"):
        env.step(0)


@pytest.mark.parametrize(
    ("settings", "ends"),
    [
        ({"opponent": "perfect"}, {-1, 0}),
        ({"opponent": "random"}, {-1, 0, 1}),
        ({"opponent": "random", "random_moves": 4}, {-1, 0, 1}),
        ({"random_moves": 4}, {0, 1}),
    ],
)
def test_how_random_games_end(settings, ends):
    env, seen, openings = TicTacToe(**settings), set(), set()
    for seed in range(300):
        board, info = env.reset(seed=seed)
        openings.add(int(board.sum()))
        is_over = False
        while not is_over:
            _, reward, is_over, _, info = env.step(env.np_random.choice(info["action_mask"].nonzero()[0]))
        seen.add(reward)
    assert seen == ends and openings == set(range(5 if "random_moves" in settings else 2))


def test_the_taxi_takes_a_shortest_way_and_an_empty_plan_is_refused():
    env = planned_taxi()
    env.reset(seed=0)
    env._observation = env.unwrapped.s = env.unwrapped.encode(0, 0, 1, 2)
    observation, reward, *_, info = env.step(([1], np.array([0.4, 3.2])))
    assert (tuple(env.unwrapped.decode(observation)), reward, info["duration"]) == ((0, 4, 4, 2), -9, 9)
    assert "action_mask" not in info and env.step(([0], np.array([0, 4])))[0] == observation
    idle = MacroSteps(Counter(), lambda *_: [], TWO)
    idle.reset()
    with pytest.raises(ValueError, match="planner gave no action"):
        idle.step(0)


def test_only_the_opponents_last_round_pays():
    env = gymnasium.make("rl_lightning/Opponent-v0", rounds=20)
    env.reset(seed=0)
    *earlier, (move, reward, is_over, *_) = (env.step(0) for _ in range(20))
    assert {step[1:3] for step in earlier} == {(0, False)} and (reward, is_over) == ([0, -1, 1][move], True)
