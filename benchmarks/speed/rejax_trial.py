"""One timed run of rejax. It runs in a venv of its own, and so imports nothing of ours."""

import json
import sys
import time

import jax
import rejax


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
    started = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    seconds, done = time.perf_counter() - started, int(state.global_step)
    return {"rate": done / seconds, "updates": int(state.actor_ts.step) / done}


if __name__ == "__main__":
    print("\n" + json.dumps(trial(**json.loads(sys.argv[1]))))
