"""MuZero. Its batched search is held against a plain one of Python objects, and against minimax."""

import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rl_lightning import MuZeroModule, PPOModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.envs.tasks.tic_tac_toe import _CELLS, _HAS_LINE, move_values
from rl_lightning.modules.muzero.search import Outcome, search
from tests.support.helpers import KeepReplay, arms_data, fit, small_data
from tests.support.losses import LN2, NUMBER, column, floats, replace, with_two_actions
from tests.support.modules import Subject


def muzero_batch(terminated):
    """An episode that ends after two steps. Each observation is its own value."""
    batch = {
        "observation": column(0.0, 4.0, 8.0, 8.0, 8.0).unsqueeze(-1),
        "action": column(1, 0, 0, 0, 0),
        "reward": column(1.0, 2.0, 0.0, 0.0, 0.0),
        "valid": column(True, True, False, False, False),
        "terminated": column(False, terminated, False, False, False),
        "search_policy": torch.tensor([[1, 0], [0.5, 0.5], *[[1, 0]] * 3]).unsqueeze(1),
        "weight": torch.full((5, 1), 0.5),
    }
    return TensorDict(batch, [5, 1])


def plain_muzero(**settings):
    module = with_two_actions(MuZeroModule(gamma=0.5, unroll_steps=2, n_step=2, **settings))
    for networks in (module.target, module.policy.networks):
        replace(
            networks,
            code=NUMBER,
            represent=lambda observation: observation,
            advance=lambda state, action: state + 1,
            predict=lambda state: (torch.tensor([0.25, 0.75]).log() + 0 * state, state, 3 * state),
        )
    return module


@pytest.mark.parametrize(
    ("players", "terminated", "expected"),
    [(1, True, [2, 2, 0]), (1, False, [4, 6, 0]), (2, True, [0, 2, 0]), (2, False, [2, -2, 0])],
)
def test_muzeros_values_bootstrap_at_a_time_limit_and_change_sign_with_the_player(
    players, terminated, expected
):
    assert plain_muzero(players=players).value_targets(muzero_batch(terminated))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("terminated", "value", "priority"), [(True, 4 + (1 + 4) / 2, 2), (False, 16 + 25 / 2, 4)]
)
def test_muzeros_losses(terminated, value, priority):
    """The unrolled values are 0, 1 and 2, and the rewards 3 and 6. What follows a time limit is unknown."""
    terms = plain_muzero().losses(muzero_batch(terminated), torch.zeros(1, 1, 1))
    assert floats(terms) == pytest.approx(
        {
            "policy": 0.5 * (2 * LN2 + math.log(16 / 3) / 2 / 2),
            "value": 0.5 * value,
            "reward": 0.5 * (4 + 16) / 2,
            "train/value": 0,
            "priority": priority,
        }
    )


def test_each_group_of_envs_has_its_temperature():
    module = MuZeroModule(temperature=[0, "linear:9:5"], simulations=5, learning_rate=0, compiled=False)
    subject = Subject("MuZeroModule")
    fit(module, subject.data(total_steps=160, warmup_steps=0, replay_ratio=0.1), kept := KeepReplay())
    fields = kept.replay.storage.fields
    is_most_visited = (fields["action",] == fields["search_policy",].argmax(1)).reshape(2, -1)[:, :80]
    assert is_most_visited[0].all() and 0.2 < is_most_visited[1].mean() < 0.8
    assert module.policy.temperatures.tolist() == [0, 5]


def test_convolutional_self_play_in_workers_and_the_raw_prior():
    module = Subject("MuZeroModule").module(players=2, network="conv", channels=4)
    data = Subject("MuZeroModule").data("rl_lightning/TicTacToe-v0", num_workers=1)
    fit(module, data, Evaluation(episodes=2, env_kwargs={"opponent": "perfect"}), Snapshot(dirpath="run"))
    prior = load("run/last.ckpt", simulations=0)
    assert module.updates and prior.predict(np.zeros((3, 3, 2)), action_mask=np.eye(9)[7])[0] == 7
    with pytest.raises(ValueError, match="simulations above 0"):
        fit(prior, small_data("rl_lightning/TicTacToe-v0", total_steps=200))


HAS_LINE, CELLS = torch.tensor(_HAS_LINE), torch.tensor(_CELLS)


def true_rules(state, action):
    """Tic-tac-toe, with no idea of a position's worth. A state is the mover's marks and the other's."""
    own, other = state.unbind(1)
    was_over = HAS_LINE[other] | (own | other == 511)
    marked = own | 1 << action
    after = torch.where(was_over[:, None], state, torch.stack([other, marked], 1))
    return Outcome(after, (HAS_LINE[marked] & ~was_over).float(), even_prior(after), torch.zeros(len(state)))


def even_prior(state):
    own, other = state.unbind(1)
    free = CELLS[511 ^ (own | other)].float()
    free[HAS_LINE[other] | (own | other == 511)] = torch.eye(9)[0]
    return free / free.sum(1, keepdim=True)


def board(text):
    """X is to move."""
    return [
        sum(1 << cell for cell, mark in enumerate(text.replace(" ", "")) if mark == side) for side in "XO"
    ]


POSITIONS = {
    "win rather than block": ("XX. OO. ...", {2}),
    "block": ("OO. .X. ...", {2}),
    "make a fork": ("X.. .O. O.X", {2}),
    "answer two corners on a side": ("O.. .X. ..O", {1, 3, 5, 7}),
    "win in three": ("XO. ... ...", {3, 4, 6}),
}


def best_moves(states, simulations, discount=-1.0):
    states = torch.tensor(states)
    visits, _ = search(
        true_rules, states, even_prior(states), torch.zeros(len(states)), simulations, discount
    )
    assert (visits.sum(1) == simulations).all() and not visits[even_prior(states) == 0].any()
    return visits.argmax(1).tolist()


def test_with_the_true_rules_it_finds_the_minimax_move():
    states = [board(text) for text, _ in POSITIONS.values()]
    for (name, (_, right)), state, move in zip(
        POSITIONS.items(), states, best_moves(states, 600), strict=True
    ):
        values = move_values(*state)
        assert right == {cell for cell, value in values.items() if value == max(values.values())}, name
        assert move in right, name


def test_it_finds_it_in_every_position_with_five_free_cells_and_only_if_it_knows_of_the_opponent():
    pairs = [marks for marks in range(512) if marks.bit_count() == 2]
    states = [(own, other) for own in pairs for other in pairs if not own & other]
    assert len(states) == 756

    def mistakes(moves):
        values = [move_values(*state) for state in states]
        return sum(each[move] < max(each.values()) for each, move in zip(values, moves, strict=True))

    assert mistakes(best_moves(states, 120)) == 0
    assert mistakes(best_moves(states, 40, discount=1.0)) > 50


class Node:
    def __init__(self, outcome):
        self.state, self.reward, self.prior, self.value = (part[0] for part in outcome)
        self.children, self.returns = {}, []


def plain_search(model, root, simulations, discount):
    low = high = float(root.value)
    for _ in range(simulations):
        path = [root]
        while True:
            node = path[-1]
            seen = 1 + sum(len(child.returns) for child in node.children.values())
            usual = (float(node.value) + sum(sum(child.returns) for child in node.children.values())) / seen
            weight = math.sqrt(seen) * (1.25 + math.log((seen + 19652 + 1) / 19652))
            scores = []
            for action, prior in enumerate(node.prior.tolist()):
                returns = node.children[action].returns if action in node.children else []
                worth = ((np.mean(returns) if returns else usual) - low) / max(high - low, 0.01)
                scores.append(worth + prior * weight / (1 + len(returns)) if prior else -math.inf)
            action = int(np.argmax(scores))
            if action not in node.children:
                break
            path.append(node.children[action])
        node.children[action] = leaf = Node(model(node.state[None], torch.tensor([action])))
        value = float(leaf.value)
        for each in reversed([*path[1:], leaf]):
            value = float(each.reward) + discount * value
            each.returns.append(value)
            low, high = min(low, np.mean(each.returns)), max(high, np.mean(each.returns))
    return [
        root.children[action].returns if action in root.children else [] for action in range(len(root.prior))
    ]


@pytest.mark.parametrize("discount", [0.9, -1.0])
@pytest.mark.parametrize("sharpness", [1, 30], ids=["bushy", "deep"])
def test_each_tree_of_a_batch_is_that_of_a_plain_search(discount, sharpness):
    weights = torch.randn(3, 6, 6, dtype=torch.float64)

    def read(state):
        return Outcome(state, state[:, 0], (sharpness * state[:, 1:4]).softmax(-1), 3 * state[:, 4])

    def model(state, action):
        return read((weights[action] @ state.unsqueeze(-1)).squeeze(-1).sin())

    roots = read(torch.randn(6, 6, dtype=torch.float64))
    roots.prior[0] = torch.tensor([0.5, 0, 0.5])
    visits, means = search(model, roots.state, roots.prior, roots.value, 35, discount)
    for index in range(6):
        returns = plain_search(model, Node([part[index:] for part in roots]), 35, discount)
        assert visits[index].tolist() == [len(each) for each in returns]
        assert_close(means[index].tolist(), [sum(each) / max(len(each), 1) for each in returns])


def test_one_line_of_play_backs_up_hand_worked_returns():
    def model(state, action):
        return Outcome(state + 1, state + 1, torch.ones(1, 1), torch.tensor([8.0]))

    visits, means = search(model, torch.zeros(1), torch.ones(1, 1), torch.zeros(1), 3, 0.5)
    # 1 + 8/2, then 1 + 2/2 + 8/4, then 1 + 2/2 + 3/4 + 8/8.
    assert visits.item() == 3 and means.item() == pytest.approx((5 + 4 + 3.75) / 3)


def test_muzero_learns_rewards_beyond_its_atoms_and_stores_them():
    def rewards(module):
        networks = module.policy.networks
        return networks(networks.represent(torch.ones(2, 1)), torch.arange(2)).reward.tolist()

    settings = {"simulations": 2, "unroll_steps": 1, "n_step": 1, "batch_size": 16, "hidden_sizes": [16]}
    module = MuZeroModule(learning_rate=0.02, compiled=False, **settings)
    fit(
        module,
        arms_data((400, 2000), total_steps=448, warmup_steps=192, replay_ratio=16),
        Snapshot(dirpath="run"),
    )
    assert rewards(module) == pytest.approx([400, 2000], rel=0.1)
    assert rewards(load("run/last.ckpt")) == rewards(module)


@pytest.mark.parametrize(
    ("module", "env", "message"),
    [
        (PPOModule, "rl_lightning/TicTacToe-v0", r"MuZeroModule\(players=2\)"),
        (lambda: MuZeroModule(network="conv"), "CartPole-v1", "one picture or board.*network='mlp'"),
    ],
)
def test_refusals(module, env, message):
    with pytest.raises(ValueError, match=message):
        fit(module(), small_data(env))
