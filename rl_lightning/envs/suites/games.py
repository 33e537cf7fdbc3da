"""Whole games' scores, for vector envs whose episodes are lives and whose rewards are clipped."""

from typing import Any

import numpy as np


class GameScores:
    def __init__(self, count: int) -> None:
        self.scores: np.ndarray = np.zeros(count)
        """Of the games under way."""

    def take(self, position: int) -> float:
        """End a game early."""
        score, self.scores[position] = float(self.scores[position]), 0.0
        return score

    def add(self, raw_reward: np.ndarray, is_game_over: np.ndarray) -> dict[str, Any]:
        """The `info` entries that `RecordEpisodeStatistics` would give."""
        scores = self.scores + raw_reward
        self.scores = np.where(is_game_over, 0.0, scores)
        return {"episode": {"r": scores}, "_episode": is_game_over}
