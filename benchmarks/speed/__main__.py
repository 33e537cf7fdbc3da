"""`python -m benchmarks.speed [NAME ...]`. Exits non-zero if a ratio misses its target."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from statistics import median

from benchmarks import records
from benchmarks.speed import memory, stored
from benchmarks.speed.turns import in_turns
from benchmarks.speed.work import WORK
from rl_lightning.core.threads import usable_threads

ROUNDS = 3
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
REJAX_PYTHON = Path(sys.prefix, "rejax/bin/python")  # It needs older packages than SBX, and so its own venv.


def command_of(kind, /, **settings):
    if kind == "rejax":
        return [REJAX_PYTHON, "-m", "benchmarks.speed.rejax_trial", json.dumps(settings)]
    return [sys.executable, "-m", "benchmarks.speed.trials", kind, json.dumps(settings)]


def trial(kind, /, cache=None, **settings):
    """Run in a fresh process and folder. `seconds` is the whole process."""
    environment = ENVIRONMENT | ({"RL_LIGHTNING_CACHE": cache} if cache else {})
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        finished = subprocess.run(
            command_of(kind, **settings), cwd=folder, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    if finished.returncode:
        sys.exit(f"{kind} {settings} failed:\n{finished.stderr}")
    return {**json.loads(finished.stdout.splitlines()[-1]), "seconds": seconds}


@functools.cache
def best_settings(library, name):
    """A peer gets whichever thread count and vector env make it fastest. JAX picks its own threads."""
    work = WORK[name]
    threads = [1] if library == "SBX" else sorted({1, os.cpu_count() or 1})
    options = [
        {"library": library, "name": name, "threads": count, "subprocesses": subprocesses}
        for count in threads
        for subprocesses in ((False, True) if work.num_envs > 1 else (False,))
    ]
    steps = (work.start_up + work.peer_steps) // 2
    commands = [command_of("peer", steps=steps, **option) for option in options]
    rates = [each["rate"] for each in in_turns(commands, ENVIRONMENT)] if len(options) > 1 else [0]
    best = options[rates.index(max(rates))]
    vector_env = "SubprocVecEnv" if best["subprocesses"] else "DummyVecEnv"
    print(f"  {library} is fastest with {vector_env}, torch threads: {best['threads']}")
    return best


def alternate(sides, measure, unit):
    """Run all sides in turn, several times over. Returns each side's measurements."""
    return compare([{name: run() for name, run in sides.items()} for _ in range(ROUNDS)], measure, unit)


def interleave(commands):
    """As `alternate`, for the rates of training runs, which can take far shorter turns."""
    rounds = [in_turns(commands.values(), ENVIRONMENT) for _ in range(ROUNDS)]
    return compare([dict(zip(commands, results, strict=True)) for results in rounds], "rate", "steps/s")


def compare(rounds, measure, unit):
    for name in (sides := rounds[0]):
        values = [results[name][measure] for results in rounds]
        shown = ", ".join(f"{value:,.{1 if value < 1000 else 0}f}" for value in values)
        print(f"  {name:<12} {shown} {unit}; {rounds[0][name]['updates'] * 1024:g} updates per 1024 steps")
    if len({round(result["updates"], 9) for results in rounds for result in results.values()}) > 1:
        sys.exit("The sides did not do the same work.")
    return {name: [results[name][measure] for results in rounds] for name in sides}


def judge(against, ours, theirs, target, unit="steps/s", case=""):
    """A row of the record, whose target may be None. Of seconds fewer are better, and of other units more."""
    pairs = zip(*((theirs, ours) if unit == "s" else (ours, theirs)), strict=True)
    ratio = median(above / below for above, below in pairs)
    label = f"{case} against {against}".strip()
    passes = target is None or ratio >= target
    verdict = "" if target is None else f", target {target:g}x: {'ok' if passes else 'MISSED'}"
    print(f"  {label}: {ratio:.2f}x{verdict}")
    sides = {"case": case, "ours": median(ours), "against": against, "theirs": median(theirs), "unit": unit}
    return sides | {"ratio": ratio, "target": target, "passes": passes}


def limit(label, value, most):
    """A row of the record."""
    print(f"  {label}: {value:,.2f}, at most {most:,.2f}: {'ok' if value <= most else 'MISSED'}")
    return {"case": label, "value": value, "limit": most, "passes": value <= most}


def training(name, targets):
    sides = {"ours": command_of("ours", name=name, steps=WORK[name].our_steps)}
    for library in targets:
        sides[library] = command_of("peer", steps=WORK[name].peer_steps, **best_settings(library, name))
    rates = interleave(sides)
    return [judge(peer, rates["ours"], rates[peer], target) for peer, target in targets.items()]


def against_rejax(name, target):
    work = WORK[name]
    shape = {
        "num_envs": work.num_envs,
        "rollout_steps": work.rollout_steps,
        "hidden_sizes": work.hidden_sizes,
    }
    sides = {
        "ours": command_of("ours", name=name, steps=work.our_steps),
        "rejax": command_of("rejax", steps=work.peer_steps, **shape, **work.settings),
    }
    return [judge("rejax", *interleave(sides).values(), target)]


def tensor_scaling():
    """Ten times the envs, with the same minibatches and so the same updates for each step."""
    work = WORK["tensor-wide"]
    sides = {
        f"{count} envs": command_of("ours", name="tensor-wide", steps=work.our_steps, num_envs=count)
        for count in (10 * work.num_envs, work.num_envs)
    }
    return [judge(f"{work.num_envs:,} envs", *interleave(sides).values(), 1.0)]


def tensor_memory():
    steps = WORK["tensor-wide"].our_steps
    short, long = (trial("ours", name="tensor-wide", steps=times * steps)["megabytes"] for times in (1, 10))
    return [limit(f"peak MB in ten times the steps, against {short:,.0f} MB", long, 1.05 * short)]


def first_run():
    work, steps = "ppo-cartpole", 100_000
    settings = best_settings("SB3", work)
    with tempfile.TemporaryDirectory() as root:
        caches = []

        def cold():
            caches.append(tempfile.mkdtemp(dir=root))
            return warm()

        def warm():
            return trial("ours", cache=caches[-1], name=work, steps=steps)

        sides = {"cold": cold, "warm": warm, "SB3": lambda: trial("peer", steps=steps, **settings)}
        seconds = alternate(sides, "seconds", "s")
    targets = {"cold": 1, "warm": 2.5}
    return [
        judge("SB3", seconds[name], seconds["SB3"], targets[name], "s", f"{name} cache") for name in targets
    ]


def sampling():
    # Longer runs, since here the two sides are closer together than a shared machine's swings are.
    work = WORK["ppo-cheetah"]
    sides = {
        "ours": lambda: trial("ours", name="ppo-cheetah", steps=4 * work.our_steps, learns=False),
        "bare": lambda: trial("bare", env=work.env, steps=4 * work.our_steps),
    }
    rates = alternate(sides, "rate", "steps/s")
    return [judge("two bare loops", rates["ours"], rates["bare"], 0.8)]


def asynchronous():
    # A step of the env is made to cost what an update does, less what acting and the plain env cost.
    plain = trial("overlap", env_seconds=0, is_async=False, steps=1500)
    sampling, learning = (share / plain["rate"] for share in plain["shares"])
    run = functools.partial(trial, "overlap", env_seconds=learning - sampling, steps=1500)
    print(f"  an update takes {learning * 1e3:.1f} ms")
    rates = alternate(
        {"async": lambda: run(is_async=True), "sync": lambda: run(is_async=False)}, "rate", "steps/s"
    )
    return [judge("the synchronous run", rates["async"], rates["sync"], 1.6)]


def two_ranks():
    sides = {
        f"{count} ranks": functools.partial(trial, "ranks", count=count, collections=60) for count in (2, 1)
    }
    return [judge("one rank", *alternate(sides, "rate", "steps/s").values(), 1.5)]


def alternating():
    names = ("alternating", "batched")
    sides = {name: functools.partial(trial, "serving", sampler=name, env_seconds=0.0005) for name in names}
    return [judge("batched", *alternate(sides, "rate", "steps/s").values(), 1.0)]


def busy():
    def beside_busy_processes():
        with contextlib.ExitStack() as stack:
            for _ in range(usable_threads()):
                stack.callback(
                    stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
                )
            return alone()

    alone = functools.partial(trial, "ours", name="ppo-cartpole", steps=8 * 2048, compiled=False)
    rates = alternate({"busy": beside_busy_processes, "alone": alone}, "rate", "steps/s")
    return [judge("itself, alone", *rates.values(), 0.25)]


def search():
    rows = []
    for compiled in (False, True):
        print(f"  {(case := 'compiled' if compiled else 'eager')}")
        sides = {f"{n} envs": functools.partial(trial, "search", envs=n, compiled=compiled) for n in (32, 1)}
        rates = alternate(sides, "rate", unit := "simulations/s")
        rows.append(judge("one env", *rates.values(), None if compiled else 8, unit, case))
    return rows


def dreamer():
    rows = []
    for preset in ("dreamer-pendulum", "dreamer-dot"):
        print(f"  {preset}")
        settings = {"as shipped": "auto", "eager": False}
        sides = {
            name: functools.partial(trial, "dreamer", preset=preset, compiled=compiled)
            for name, compiled in settings.items()
        }
        rates = alternate(sides, "rate", unit := "updates/s")
        rows.append(judge("eager", *rates.values(), 1, unit, preset))
    return rows


def replay():
    rows = []
    for kind in memory.KINDS:
        result = trial("memory", kind=kind)
        for capacity, full, growth in zip(memory.CAPACITIES, result["full"], result["growth"], strict=True):
            label = f"{kind}: bytes a transition at {capacity:,}"
            rows.append(
                limit(f"{label} (its raw fields take {result['raw']:,})", full, 1.15 * result["raw"] + 48)
            )
            rows.append(limit(f"{label}, added by another lap", growth, 0.01 * full))
        for action in ("add", "sample"):
            small, large = result[action]
            rows.append(
                limit(f"{kind}: time to {action} in the larger replay over the smaller", large / small, 1.5)
            )
    return rows


def data_sets():
    small, large = (trial("stored", steps=steps)["megabytes"] for steps in stored.STEPS)
    return [limit(f"peak MB on ten times the data, against {small:,.0f} MB", large, 1.5 * small)]


TARGETS = {
    "ppo-cartpole": {"SB3": 18, "SBX": 2.5},
    "ppo-cheetah": {"SB3": 10, "SBX": 2.5},
    "ppo-pong": {"SB3": 2},
    "dqn-cartpole": {"SB3": 8},
    "sac-pendulum": {"SB3": 2.6, "SBX": 1.25},
}
TENSOR_TARGETS = {"tensor-narrow": 1.25, "tensor-wide": 1.5}
WITH_PEERS = {*TARGETS, "first-run"}
WORKLOADS = {
    **{name: functools.partial(training, name, targets) for name, targets in TARGETS.items()},
    **{name: functools.partial(against_rejax, name, target) for name, target in TENSOR_TARGETS.items()},
    "tensor-scaling": tensor_scaling,
    "first-run": first_run,
    "sampling": sampling,
    "async": asynchronous,
    "ddp": two_ranks,
    "alternating": alternating,
    "busy": busy,
    "search": search,
    "dreamer": dreamer,
    "memory": replay,
    "data-sets": data_sets,
    "tensor-memory": tensor_memory,
}


def rejax_versions():
    (packages,) = REJAX_PYTHON.parents[1].glob("lib/python*/site-packages")
    found = (next(metadata.distributions(name=name, path=[str(packages)])) for name in ("rejax", "jax"))
    return {each.name: each.version for each in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(WORKLOADS)}; all by default")
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    peers = ("stable_baselines3", "sbx", "mujoco", "ale_py", "cv2")
    if {*names} & WITH_PEERS and not all(map(importlib.util.find_spec, peers)):
        parser.error('the peers are missing: pip install ".[bench]"')
    if {*names} & {*TENSOR_TARGETS} and not REJAX_PYTHON.exists():
        parser.error(f"rejax is missing: make {sys.prefix}/.rejax VENV={sys.prefix}")
    sys.stdout.reconfigure(line_buffering=True)
    verdicts = []
    for name in names:
        print(name)
        rows = WORKLOADS[name]()
        peers = ["stable-baselines3", "sbx-rl"] * (name in WITH_PEERS)
        records.record("speed", name, rows, peers, rejax_versions() if name in TENSOR_TARGETS else None)
        verdicts += [row["passes"] for row in rows]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
