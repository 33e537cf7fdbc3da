"""`python -m benchmarks.speed [NAME ...]`. Exits non-zero if a ratio misses its target."""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.speed.trials import COLLECTION

ROUNDS = 3
OUR_STEPS, PEER_STEPS, TUNING_STEPS = 100 * COLLECTION, 12 * COLLECTION, 5 * COLLECTION


def trial(kind, cache=None, **settings):
    """Run in a fresh process and folder. `seconds` is the whole process."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    if cache:
        environment["RL_LIGHTNING_CACHE"] = cache
    command = [sys.executable, "-m", "benchmarks.speed.trials", kind, json.dumps(settings)]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if finished.returncode:
        sys.exit(f"{kind} {settings} failed:\n{finished.stderr}")
    return {**json.loads(finished.stdout.splitlines()[-1]), "seconds": seconds}


@functools.cache
def best_settings(library, env):
    """A peer gets whichever thread count and vector env make it fastest. JAX picks its own threads."""
    threads = [1] if library == "SBX" else sorted({1, os.cpu_count() or 1})
    options = [
        {"library": library, "env": env, "threads": count, "subprocesses": subprocesses}
        for count in threads
        for subprocesses in (False, True)
    ]
    best = max(options, key=lambda option: trial("peer", steps=TUNING_STEPS, **option)["rate"])
    vector_env = "SubprocVecEnv" if best["subprocesses"] else "DummyVecEnv"
    print(f"  {library} is fastest with {vector_env}, torch threads: {best['threads']}")
    return best


def alternate(sides, measure, unit):
    """Run all sides in turn, several times over. Returns each side's measurements."""
    rounds = [{name: run() for name, run in sides.items()} for _ in range(ROUNDS)]
    for name in sides:
        values = [results[name][measure] for results in rounds]
        shown = ", ".join(f"{value:,.{1 if value < 1000 else 0}f}" for value in values)
        work = rounds[0][name]["updates"] * COLLECTION
        print(f"  {name:<10} {shown} {unit}; {work:g} updates per {COLLECTION} steps")
    if len({round(result["updates"], 9) for results in rounds for result in results.values()}) > 1:
        sys.exit("The sides did not do the same work.")
    return {name: [results[name][measure] for results in rounds] for name in sides}


def judge(label, numerators, denominators, target):
    ratio = median(above / below for above, below in zip(numerators, denominators, strict=True))
    print(f"  {label}: {ratio:.2f}x, target {target:g}x: {'ok' if ratio >= target else 'MISSED'}")
    return ratio >= target


def ppo(env, targets):
    sides = {"ours": functools.partial(trial, "ours", env=env, steps=OUR_STEPS)}
    for library in targets:
        sides[library] = functools.partial(trial, "peer", steps=PEER_STEPS, **best_settings(library, env))
    rates = alternate(sides, "rate", "steps/s")
    return [judge(f"against {name}", rates["ours"], rates[name], target) for name, target in targets.items()]


def first_run():
    env, steps = "CartPole-v1", 100_000
    settings = best_settings("SB3", env)
    with tempfile.TemporaryDirectory() as root:
        caches = []

        def cold():
            caches.append(tempfile.mkdtemp(dir=root))
            return warm()

        def warm():
            return trial("ours", cache=caches[-1], env=env, steps=steps)

        sides = {"cold": cold, "warm": warm, "SB3": lambda: trial("peer", steps=steps, **settings)}
        seconds = alternate(sides, "seconds", "s")
    targets = {"cold": 1, "warm": 2.5}
    return [judge(f"{name} against SB3", seconds["SB3"], seconds[name], targets[name]) for name in targets]


def sampling():
    # Longer runs, since here the two sides are closer together than a shared machine's swings are.
    settings = {"env": "HalfCheetah-v5", "steps": 4 * OUR_STEPS}
    sides = {
        "ours": lambda: trial("ours", learns=False, **settings),
        "bare": lambda: trial("bare", **settings),
    }
    rates = alternate(sides, "rate", "steps/s")
    return [judge("against two bare loops", rates["ours"], rates["bare"], 0.8)]


WORKLOADS = {
    "ppo-cartpole": lambda: ppo("CartPole-v1", {"SB3": 5, "SBX": 2.5}),
    "ppo-cheetah": lambda: ppo("HalfCheetah-v5", {"SB3": 4, "SBX": 2.5}),
    "first-run": first_run,
    "sampling": sampling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(WORKLOADS)}; all by default")
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if not all(map(importlib.util.find_spec, ("stable_baselines3", "sbx", "mujoco"))):
        parser.error('the peers are missing: pip install ".[bench]"')
    sys.stdout.reconfigure(line_buffering=True)
    verdicts = []
    for name in names:
        print(name)
        verdicts += WORKLOADS[name]()
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
