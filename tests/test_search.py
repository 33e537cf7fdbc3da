"""The batched tree search, against a plain one of Python objects and against minimax."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rl_lightning.envs.tasks.tic_tac_toe import _CELLS, _HAS_LINE, move_values
from rl_lightning.modules.muzero.search import Outcome, search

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
