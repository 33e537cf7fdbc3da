import itertools

import gymnasium
import numpy as np
import pytest

from rl_lightning import SamplerDataModule
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.envs.tasks import Counter
from tests.support.helpers import MemoryLogger, are_identical, fit, run_script, small_data, small_ppo, trainer


def test_no_two_envs_share_a_seed_across_runs_training_evaluation_and_resuming():
    seeds = []

    class Listening(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    for seed in range(5):
        data = small_data(Listening, num_envs=8, seed=seed, total_steps=1)
        module = fit(None, data, Evaluation(episodes=8))
        trainer(Evaluation(episodes=8)).test(module, data, verbose=False)
        fit(module, small_data(Listening, num_envs=8, seed=seed, total_steps=200))
    given = [seed for seed in seeds if seed is not None]
    assert len(given) == len(set(given)) == 5 * 4 * 8


def test_short_episodes_are_not_favoured():
    lengths = itertools.cycle([1, 99])
    evaluation = Evaluation(env=lambda: Counter(next(lengths)), episodes=10, num_envs=2)
    metrics = fit(None, small_data(Counter), evaluation).trainer.callback_metrics
    assert [metrics[f"eval/return{kind}"] for kind in ("", "_std", "_min", "_max")] == [50, 49, 1, 99]
    assert metrics["eval/capped"] == 0


def test_the_number_of_envs_does_not_change_the_episodes():
    module = fit()
    scores = [
        trainer(Evaluation(episodes=7, num_envs=count)).validate(module, small_data()) for count in (1, 3, 7)
    ]
    assert scores[0] == scores[1] == scores[2]
    assert scores[0][0]["eval/return_std"] > 0


def test_an_endless_env_stops_at_a_cap_and_is_reported_as_capped():
    module = fit(None, small_data(lambda: Counter(10**9)), Evaluation(episodes=1, max_episode_steps=25))
    metrics = module.trainer.callback_metrics
    assert (metrics["eval/length"], metrics["eval/return"], metrics["eval/capped"]) == (25, 25, 1)


def test_evaluation_changes_neither_statistics_nor_weights():
    def noisy():  # It draws from NumPy's global generator, as careless envs do.
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CartPole-v1"), lambda r: r + np.random.rand()
        )

    def run(*callbacks):
        module = small_ppo(normalize_observations=True, normalize_rewards=True, recurrent=True)
        return fit(module, small_data(noisy, total_steps=128, steps_per_epoch=32), *callbacks)

    assert are_identical(run(), run(Evaluation(deterministic=False)))


def test_named_sets_are_logged_apart():
    logger = MemoryLogger()
    sets = [
        Evaluation(),
        Evaluation(name="long", env_kwargs={"length": 9}),
        Evaluation(name="own", env=Counter),
    ]
    fit(None, small_data("rl_lightning/Counter-v0", env_kwargs={"length": 2}), *sets, logger=logger)
    assert [logger.series(f"eval/{name}return") for name in ("", "long/", "own/")] == [
        {64: 2},
        {64: 9},
        {64: 5},
    ]


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([{}, {}], "Give each a name"),
        ([{"env": "Pendulum-v1"}], "evaluation env has"),
        ([{"env": "No-v0"}], "no env"),
    ],
)
def test_a_mistake_shows_before_training(sets, message):
    module = small_ppo()
    with pytest.raises(ValueError, match=message):
        fit(module, None, *(Evaluation(**settings) for settings in sets))
    assert module.env_steps == 0


def test_validate_needs_no_callback_logs_at_the_exact_step_and_leaves_the_trainer_as_it_was():
    logger = MemoryLogger()
    shared, module = trainer(logger=logger), small_ppo()
    shared.fit(module, small_data(Counter))
    module.env_steps = 16_777_217
    assert shared.validate(module, small_data(Counter))[0]["eval/return"] == 5
    assert logger.series("eval/return") == {16_777_217: 5}
    assert not any(isinstance(callback, Evaluation) for callback in shared.callbacks)
    with pytest.raises(ValueError, match="Pass it as env"):
        shared.validate(module, SamplerDataModule())


def test_a_checkpoint_reproduces_its_logged_score_in_a_new_process():
    logger = MemoryLogger()
    module = small_ppo(normalize_observations=True, recurrent=True, learning_rate=0.01, compiled=True)
    fit(module, small_data("Pendulum-v1", seed=None), Snapshot(dirpath="."), Evaluation(), logger=logger)
    printed = run_script(
        """
        from rl_lightning import SamplerDataModule, load
        from tests.support.helpers import trainer

        module = load("last.ckpt")
        print(trainer().validate(module, SamplerDataModule(), verbose=False)[0]["eval/return"])
        module.policy.encoder.inputs[0].moments.mean.zero_()
        print(trainer().validate(module, SamplerDataModule(), verbose=False)[0]["eval/return"])
    """,
        OMP_NUM_THREADS="2",
    )
    reproduced, without_normaliser = map(float, printed.split())
    assert reproduced == logger.series("eval/return")[64] != without_normaliser
