"""Which rows a minibatch is made from."""

import numpy as np

from rl_lightning.core.arrays import Arrays, Forms
from rl_lightning.core.contracts import TaskShape
from rl_lightning.data.replay.storage import Rows, Storage
from rl_lightning.data.replay.sum_tree import SumTree

LEAST_PRIORITY = 1e-6  # So that a row with no error can still be drawn.
FIRST_PRIORITY = 1 - LEAST_PRIORITY  # A weight of 1, for new rows until any has been given a priority.


def require_finite(priorities: np.ndarray) -> None:
    if not np.isfinite(priorities).all():
        raise FloatingPointError("A priority is NaN or infinite. Check the loss that gave it.")


def _ones(count: int) -> np.ndarray:
    (weights := np.empty(count, np.float32)).fill(1)  # `np.ones` has a wrapper in Python.
    return weights


class Selector:
    """By default it keeps nothing of its own, and so no priorities."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.forms: Forms = {}

    def attach(self, arrays: Arrays) -> None:
        pass

    def is_empty(self) -> bool:
        return self._storage.is_empty()

    def admit(self, rows: Rows, priorities: np.ndarray | None) -> None:
        """These rows can now be drawn. With no priorities they get the highest so far."""

    def retire(self, rows: Rows) -> None:
        """These rows can no longer be drawn."""

    def draw(self, count: int, generator: np.random.Generator, beta: float) -> tuple[Rows, np.ndarray]:
        """Rows, and the weights of their losses."""
        raise NotImplementedError

    def reprioritize(self, rows: Rows, priorities: np.ndarray) -> None:
        pass

    def priorities(self, rows: Rows) -> np.ndarray:
        """NaN for a row that has none."""
        return np.full(len(rows.env), np.nan)


class Uniform(Selector):
    """Every stored row is as likely as any other."""

    def draw(self, count: int, generator: np.random.Generator, beta: float) -> tuple[Rows, np.ndarray]:
        head = self._storage.head
        if len(head) == 1:  # On a minibatch, each NumPy call costs more than its arithmetic.
            tail = self._storage.tail.item()
            numbers = (generator.random(count) * (head.item() - tail)).astype(np.int64)
            numbers += tail
            return Rows(np.zeros(count, np.int64), numbers), _ones(count)
        ends = (head - self._storage.tail).cumsum()
        places = (generator.random(count) * ends.item(-1)).astype(np.int64)
        env = ends.searchsorted(places, side="right")
        return Rows(env, places + (head - ends).take(env)), _ones(count)


class PerTask(Selector):
    """Some of the envs, each with as many neighbouring columns as the others, drawn from all its rows."""

    def __init__(self, storage: Storage, shape: TaskShape) -> None:
        super().__init__(storage)
        self._shape = shape
        self.forms = {
            ("context", "numbers"): ((storage.num_envs, shape.recent), np.int64),
            ("context", "count"): ((storage.num_envs,), np.int64),
        }

    def attach(self, arrays: Arrays) -> None:
        # For each env, a ring of the rows that contexts are drawn from, and how many it has ever taken.
        self._numbers, self._count = arrays["context", "numbers"], arrays["context", "count"]
        self._numbers.fill(-1)

    def add(self, piece: Arrays, rows: Rows) -> None:
        """Take note of new rows."""
        valid, among = piece["valid",], self._shape.among
        is_taken = valid if among is None else valid & piece[among,]
        place = (is_taken.cumsum(0) + (self._count - 1))[is_taken]
        self._count += is_taken.sum(0)
        env, number = rows.where(is_taken[valid])
        stays = place >= self._count[env] - self._shape.recent
        self._numbers[env[stays], place[stays] % self._shape.recent] = number[stays]

    def is_empty(self) -> bool:
        return not (self._storage.head > self._storage.tail).all()

    def draw(self, count: int, generator: np.random.Generator, beta: float) -> tuple[Rows, np.ndarray]:
        storage, tasks = self._storage, self._shape.tasks
        env = generator.permutation(storage.num_envs).take(np.arange(count) // (count // tasks), mode="wrap")
        tail = storage.tail[env]
        numbers = tail + (generator.random(count) * (storage.head[env] - tail)).astype(np.int64)
        return Rows(env, numbers), _ones(count)

    def context(self, rows: Rows, generator: np.random.Generator) -> Rows:
        """Recent steps for each task of a draw, padded to a multiple of its columns.

        A task that has too few goes through them again. One whose flagged steps have all left replay gives
        its latest of any kind.
        """
        storage, shape = self._storage, self._shape
        columns = len(rows.env) // shape.tasks
        env, width = rows.env[::columns, None], -(-shape.context // columns) * columns
        head, tail = storage.head[env], storage.tail[env]
        flagged = (self._numbers[env[:, 0]] >= tail).sum(1, keepdims=True)
        held = np.where(flagged, flagged, np.minimum(head - tail, shape.recent))

        def numbers(places: np.ndarray) -> np.ndarray:
            back = places - held  # Place 0 is the oldest.
            return np.where(
                flagged, self._numbers[env, (self._count[env] + back) % shape.recent], head + back
            )

        if shape.in_order:
            start = generator.integers(np.maximum(held - shape.context, 0) + 1)
            opening = start - storage.steps_of(Rows(env, numbers(start)))
            # From an episode's first step, since acting reads it from there: this one's, or else the next's.
            if (opening < 0).any():
                is_first = storage.steps_of(Rows(env, numbers(np.arange(shape.recent) % held))) == 0
                later = np.where(is_first.any(1), is_first.argmax(1), start[:, 0])
                opening = np.where(opening < 0, later[:, None], opening)
            picks = (opening + np.arange(width)) % held
        else:
            picks = (generator.random((shape.tasks, width)) * held).astype(np.int64)
        return Rows(env.repeat(width), numbers(picks).reshape(-1))


class Prioritized(Selector):
    """Admitted rows, in proportion to their priority to the power `alpha` (Schaul et al. 2016).

    With an `alpha` of 0 this is a uniform draw among the admitted rows.
    """

    def __init__(self, storage: Storage, alpha: float) -> None:
        super().__init__(storage)
        self._alpha = alpha
        self._tree = SumTree(storage.size)
        self.forms = {**self._tree.forms, ("highest",): ((1,), np.float64)}

    def attach(self, arrays: Arrays) -> None:
        self._tree.attach(arrays)
        self._highest = arrays["highest",]

    def is_empty(self) -> bool:
        return not self._tree.total()

    def admit(self, rows: Rows, priorities: np.ndarray | None) -> None:
        weights = (self._highest[0] or 1.0) if priorities is None else self._weigh(priorities)
        self._tree.set(self._storage.slots(*rows), weights)

    def retire(self, rows: Rows) -> None:
        self._tree.set(self._storage.slots(*rows), 0.0)

    def draw(self, count: int, generator: np.random.Generator, beta: float) -> tuple[Rows, np.ndarray]:
        # One draw from each of `count` equal parts, which has the same mean and less variance.
        slots = self._tree.find((np.arange(count) + generator.random(count)) / count)
        env, place = np.divmod(slots, self._storage.length)
        tail = self._storage.tail[env]
        weights = self._tree.weights[slots]
        corrections = (weights.min() / weights) ** beta  # The largest of a minibatch is 1.
        return Rows(env, tail + (place - tail) % self._storage.length), corrections.astype(np.float32)

    def reprioritize(self, rows: Rows, priorities: np.ndarray) -> None:
        self._tree.set(self._storage.slots(*rows), self._weigh(priorities))

    def priorities(self, rows: Rows) -> np.ndarray:
        weights = self._tree.weights[self._storage.slots(*rows)]
        if not self._alpha:
            return np.full(len(weights), np.nan)
        return np.where(weights > 0, weights ** (1 / self._alpha) - LEAST_PRIORITY, np.nan)

    def highest(self) -> float | None:
        weight = float(self._highest[0])
        return weight ** (1 / self._alpha) - LEAST_PRIORITY if weight and self._alpha else None

    def restore_highest(self, priority: float) -> None:
        self._highest[0] = 0
        self._weigh(np.array([priority]))

    def _weigh(self, priorities: np.ndarray) -> np.ndarray:
        require_finite(priorities)
        weights = (np.abs(priorities, dtype=np.float64) + LEAST_PRIORITY) ** self._alpha
        self._highest[0] = weights.max(initial=self._highest[0])
        return weights
