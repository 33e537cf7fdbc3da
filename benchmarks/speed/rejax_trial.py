"""One timed run of rejax. It runs in a venv of its own, and so cannot import the library."""

import json
import sys
import time

import jax
import rejax

from benchmarks.speed.turns import wait_for_the_others


def trial(num_envs, rollout_steps, hidden_sizes, batch_size, n_epochs, steps):
    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        num_envs=num_envs,
        num_steps=rollout_steps,
        num_epochs=n_epochs,
        num_minibatches=num_envs * rollout_steps // batch_size,
        agent_kwargs={"hidden_layer_sizes": hidden_sizes, "activation": "tanh"},
        total_timesteps=steps,
        eval_freq=steps,
        max_grad_norm=0.5,
    ).replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(0)
    train = jax.jit(algorithm.train).lower(key).compile()
    wait_for_the_others()
    started = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    ended, done = time.perf_counter(), int(state.global_step)
    return {
        "rate": done / (ended - started),
        "updates": int(state.actor_ts.step) / done,
        "period": (started, ended),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(trial(**json.loads(sys.argv[1]))))
