import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning.envs.pomdp.env import POMDP
from rl_lightning.envs.pomdp.parser import read_pomdp
from tests.support.helpers import collect

HEAD = "discount: 0.9\nvalues: reward\nstates: a b c\nactions: 2\nobservations: x y\n"
WHOLE = HEAD + "T: * identity\nO: * uniform\n"


def read(text, encoding="utf-8"):
    Path("task.pomdp").write_bytes(text.encode(encoding))
    return read_pomdp(Path("task.pomdp"))


def written(random):
    """A file in a random mix of every style, and the tables that plain assignments make of its entries."""
    sizes = {kind: random.randint(1, 3) for kind in ("states", "actions", "observations")}
    names = {
        kind: random.choice(
            [None, [f"{random.choice(['T', 'ü', 'start'])}-{index}" for index in range(size)]]
        )
        for kind, size in sizes.items()
    }
    sign, (states, _, observations) = random.choice([1, -1]), sizes.values()
    words = [[kind, ":", *(names[kind] or [size])] for kind, size in sizes.items()]
    words += [["values", ":", "reward" if sign > 0 else "cost"], ["discount", ":", ".5"]]
    random.shuffle(words)
    axes = {"T": ["actions", "states", "states"], "O": ["actions", "states", "observations"]}
    axes["R"] = [*axes["T"], "observations"]
    tables = {table: np.zeros([sizes[kind] for kind in kinds]) for table, kinds in axes.items()}

    def chances(*shape):
        counts = np.reshape([random.randint(1, 4) for _ in range(np.prod(shape))], shape)
        return counts / counts.sum(-1, keepdims=True)

    def enter(table, index, value, shorthand=None):
        tables[table][tuple(slice(None) if at == "*" else at for at in index)] = value
        words.append([table])
        for kind, at in zip(axes[table], index, strict=False):
            words[-1] += [":", random.choice([at, names[kind][at]]) if names[kind] and at != "*" else at]
        styles = ["{:.9f}", "{:+.8e}", "{:.9g}"]
        words[-1] += (
            [shorthand] if shorthand else [random.choice(styles).format(each) for each in np.ravel(value)]
        )

    words.append(["start", ":", *(start := chances(states))])
    enter("T", ["*"], np.eye(states), "identity"), enter("O", ["*"], 1 / observations, "uniform")
    for table in random.choices("TOR", k=8):
        depth = random.randint(1 + (table == "R"), len(axes[table]))
        index = [random.choice(["*", random.randrange(sizes[kind])]) for kind in axes[table][:depth]]
        shape = tables[table].shape[depth:]
        if table == "R":
            enter(table, index, random.uniform(-9, 9) * (chances(*shape) if shape else 1))
        elif depth == 3:
            for place, chance in enumerate(chances(tables[table].shape[-1])):
                enter(table, [*index[:2], place], chance)
        elif random.random() < 0.3:
            enter(
                table,
                index,
                *((start, "reset") if (table, depth) == ("T", 2) else (1 / shape[-1], "uniform")),
            )
        else:
            enter(table, index, chances(*shape))
    end = random.choice(["\n", "\r\n", "\r"])
    gaps = [" ", " ", "\t", end, f" # T: 0 : a comment{end}"]
    text = end.join("".join(str(word) + random.choice(gaps) for word in line) for line in words)
    text = re.sub("[ \t]*:[ \t]*", ":", text) if random.random() < 0.5 else text
    return text, (start, tables["T"], tables["O"], sign * tables["R"])


@settings(max_examples=200)
@given(st.randoms(use_true_random=True), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_generated_files_give_their_tables(random, encoding):
    text, expected = written(random)
    for got, wanted in zip(read(text, encoding), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-7, strict=True)


@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_a_damaged_file_is_read_or_refused_with_a_line(random):
    text, place = written(random)[0], random.random()
    cut = int(place * len(text))
    try:
        tables = read(
            text[:cut]
            + random.choice(["", " * ", ":", "-", "e9", " R "])
            + text[cut + random.choice([0, 1, 9, 9999]) :]
        )
    except ValueError as error:
        assert re.match(r"task.pomdp, line \d+: ", str(error))
    else:
        assert np.allclose(tables.transitions.sum(-1), 1) and np.isfinite(tables.rewards).all()


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("", [1 / 3] * 3),
        ("start: uniform", [1 / 3] * 3),
        ("start: b", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start:\n0.33 0.33 0.33", [1 / 3] * 3),
        ("start include: a 2", [0.5, 0, 0.5]),
        ("start exclude : a", [0, 0.5, 0.5]),
    ],
)
def test_starts(line, start):
    assert read(HEAD + line + WHOLE.removeprefix(HEAD.rstrip())).start == pytest.approx(start)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (WHOLE + "T: 0 : bb : a 1", "line 8: 'bb' is none of the states.*Did you mean 'b'"),
        (WHOLE + "T: 2 uniform", "line 8: '2' is none of the actions, which are numbered 0 to 1"),
        (WHOLE + "T: 1\n1 0 0\n0 .5 0\n0 0 1", "line 10: the row T: 1 : b sums to 0.5"),
        (WHOLE + "O: 0 : a\n1\nR: 0 : a 1", "line 9: this O: entry needs 2 numbers, but has 1"),
        (WHOLE + "O: 0 : a 1 0\r0", "line 9: this O: entry needs 2 numbers, but has more"),
        (WHOLE + "O: 0 : a -1 2", "line 8: -1 is no probability"),
        (WHOLE + "R: 0 : a : * : * nan", "line 8: .* a finite number here, not 'nan'"),
        (WHOLE + "states: 4", "line 8: states was given in line 3"),
        (HEAD + "T: * identity", "line 6: the row O: 0 : a is never given"),
        (HEAD + "start: 0.5 0.5\nT: * identity", "line 6: start: needs 3 numbers"),
        ("states: 2\nT: * identity", "line 2: actions: must come first"),
        ("states: 2\naction: 2", "line 2: 'action :' is no heading"),
        (WHOLE.replace("a b c", "9" * 12), "line 3: tables for 999,999,999,999 states.* need .* of memory"),
    ],
)
def test_an_error_names_its_line(text, problem):
    with pytest.raises(ValueError, match=f"task.pomdp, {problem}"):
        read(text)


def test_rewards_take_memory_only_along_the_axes_that_matter():
    rewards = read(WHOLE.replace("x y", "1000") + "R: * : b : * : * 2").rewards
    assert rewards.shape == (2, 3, 3, 1000) and rewards.base.size == 3 and rewards[1, 1, 2, 999] == 2


def test_tigers_frequencies_match_its_tables():
    env = POMDP(num_envs=60_000)
    assert (env.reset(seed=0)[0] == 2).all()
    actions = np.arange(env.num_envs) % 3
    heard, reward, *_, info = env.step(actions)
    before, after = info["state"], env.step(actions)[-1]["state"]
    for action, (stays, is_right, pays) in enumerate([(1, 0.85, -1), (0.5, 0.5, -100), (0.5, 0.5, 10)]):
        own = actions == action
        frequencies = [each[own].mean() for each in (before, before == after, heard == after)]
        assert frequencies == pytest.approx([0.5, stays, is_right], abs=0.012)
        assert set(reward[own & (before == 0)]) == {pays}


def test_a_file_is_sampled_in_workers_with_true_last_observations():
    read(WHOLE + "start: c\nO: * : c 0 1\nR: * : c : * : * 3")
    options = {"path": "task.pomdp", "max_episode_steps": 4}
    batch = collect("rl_lightning/POMDP-v0", env_kwargs=options, num_workers=1)
    assert batch["observation"][:5, 0].tolist() == [2, 1, 1, 1, 2] and batch["truncated"][3].all()
    assert (batch["next_observation"] == 1).all() and (batch["reward"] == 3).all()
