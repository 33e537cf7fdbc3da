"""`python -m benchmarks.faults [NAME ...]`: runs that are killed, starved of disk, or left going. Linux only.

Each drives the real command line. The exit status is non-zero if a run hangs, loses its snapshot, logs a
step twice, leaves something behind or grows.
"""

import argparse
import collections
import contextlib
import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import records

RUN = Path("runs/version_0")
SNAPSHOTS = RUN / "snapshots"
COMMAND = [
    *(
        sys.executable,
        "-m",
        "rl_lightning",
        "fit",
        "--resume",
        "--model=R2D1Module",
        "--data.env=CartPole-v1",
    ),
    *("--data.replay_capacity=5e4", "--data.replay_ratio=2", "--data.total_steps=1e12"),
    *("--data.steps_per_epoch=2048", "--snapshot.replay=true", "--evaluation.episodes=1"),
    *("--trainer.callbacks+=AsyncThrottle", "--trainer.accelerator=cpu", "--trainer.log_every_n_steps=2"),
]
DEADLINE = 120
MARK = "RL_LIGHTNING_FAULTS"  # In the environment of every process of a run, however it is orphaned.


class Failure(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Failure(problem)


def wait_for(condition, what, pause=0.02):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        require(time.monotonic() < deadline, f"no {what} within {DEADLINE} s")
        time.sleep(pause)


def family():
    members = psutil.process_iter(["environ", "status"])
    return [
        each
        for each in members
        if (each.info["environ"] or {}).get(MARK) == os.getcwd()
        and each.info["status"] != psutil.STATUS_ZOMBIE
    ]


@contextlib.contextmanager
def running(*flags):
    environment = os.environ | {MARK: os.getcwd(), "TMPDIR": str(Path("temporary").absolute())}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    Path("temporary").mkdir(exist_ok=True)
    with open("errors.txt", "w") as errors:
        process = subprocess.Popen(
            [*COMMAND, *flags], env=environment, stdout=subprocess.DEVNULL, stderr=errors
        )
    try:
        yield process
    finally:
        for member in family():
            member.kill()
        process.wait()


def snapshot_stamp():
    with contextlib.suppress(FileNotFoundError):
        return (SNAPSHOTS / "last.ckpt").stat().st_mtime_ns


def wait_for_snapshot(process):
    stamp = snapshot_stamp()
    wait_for(lambda: snapshot_stamp() != stamp or process.poll() is not None, "new snapshot")
    require(process.poll() is None, "the run ended by itself")


def wait_for_end(process):
    wait_for(lambda: process.poll() is not None, "end of the learner")
    wait_for(lambda: not family(), "end of the workers")


def whole_snapshot():
    """Its env steps, once the checkpoint and every byte of its replay have been read."""
    import zipfile

    from rl_lightning import load
    from rl_lightning.data.replay.files import read_index
    from rl_lightning.training.lightning.checkpoints import read_checkpoint

    steps = load(SNAPSHOTS / "last.ckpt").env_steps
    replay = SNAPSHOTS / f"{read_checkpoint(SNAPSHOTS / 'last.ckpt')['replay']['name']}-rank0.npz"
    index = read_index(replay)
    for path in (replay, *(index.folder / part.name for part in index.parts)):
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, f"{path} is damaged")
    require(index.header["collected"] == steps, "replay and checkpoint are from different steps")
    return steps


def finish_cleanly():
    with running() as process:
        wait_for_snapshot(process)
        process.terminate()
        wait_for_end(process)
    require(process.returncode == 0, "SIGTERM did not stop the run cleanly")
    with (RUN / "progress.csv").open(newline="") as file:
        steps = [int(row["env_steps"]) for row in csv.DictReader(file)]
    require(
        steps == sorted(set(steps)) and steps[-1] == whole_snapshot(),
        "the log has a step twice, or lacks one",
    )
    files = [*SNAPSHOTS.iterdir(), *RUN.rglob(".*")]
    require(len(files) == 3 and len(list(RUN.parent.iterdir())) == 1, f"files are left behind: {files}")
    return steps[-1]


def kills(options):
    chance, victims, steps, cuts = random.Random(options.seed), collections.Counter(), 0, 0
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)  # Other programs use it too.
    for _ in range(options.kills):
        victim = chance.choice(["a worker", "the learner", "the learner in mid-snapshot"])
        with running(f"--data.sampler={chance.choice(['parallel', 'batched', 'alternating'])}") as process:
            wait_for_snapshot(process)
            time.sleep(chance.uniform(0, 1.5))
            if "snapshot" in victim:
                pattern = chance.choice([".last.ckpt.*", ".replay-*", "replay-steps/.*"])
                wait_for(
                    lambda pattern=pattern: any(SNAPSHOTS.glob(pattern)), "snapshot being written", pause=0
                )
            (
                chance.choice(psutil.Process(process.pid).children(recursive=True))
                if "worker" in victim
                else process
            ).kill()
            wait_for_end(process)
        said = Path("errors.txt").read_text()
        require("worker" not in victim or "killed by SIGKILL" in said, "a killed worker was not reported")
        require("starts empty" not in said, "a resume lost its replay")
        steps, before = whole_snapshot(), steps
        require(steps > before, "a resume made no progress")
        victims[victim] += 1
        cuts += any(SNAPSHOTS.rglob(".*.partial"))
    steps = finish_cleanly()
    left = [path for path in Path("temporary").rglob("*") if path.is_file() and path.stat().st_size]
    left += Path("/dev/shm").iterdir()
    require(not left, f"temporary files are left behind: {left}")
    counts = ", ".join(f"{count} of {victim}" for victim, count in sorted(victims.items()))
    return f"{options.kills} kills ({counts}); {cuts} cut a file short. Resumed up to env step {steps:,}"


def full_disk(options):
    """On a small file system that only this benchmark sees."""
    RUN.parent.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", RUN.parent], check=True)
    try:
        filler = RUN.parent / "filler"
        for spare in (0, 300_000):  # With none, a log may fail first. With some, the snapshot does.
            with running() as process:
                wait_for_snapshot(process)
                process.send_signal(signal.SIGSTOP)
                steps, room = whole_snapshot(), os.statvfs(RUN)
                filler.write_bytes(bytes(max(room.f_bavail * room.f_frsize - spare, 0)))
                process.send_signal(signal.SIGCONT)
                wait_for_end(process)
            message = Path("errors.txt").read_text().strip().splitlines()[-1]
            require(
                process.returncode == 1 and "ree some space" in message, "a full disk gave no clear error"
            )
            require(whole_snapshot() >= steps, "a full disk cost the last snapshot")
            print(f"  with {spare:,} bytes free: {message}")
            filler.unlink()
        return (
            f"A clear error and a whole snapshot, twice. It then resumed, up to env step {finish_cleanly():,}"
        )
    finally:
        subprocess.run(["umount", RUN.parent], check=True)


def own_bytes(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return sum(1024 * int(status[name].split()[0]) for name in ("RssAnon", "RssShmem"))


def memory(options):
    """Resident and not backed by a file, so other programs that map the same libraries change nothing."""
    sizes = []
    with running("--data.steps_per_epoch=2e4", "--trainer.log_every_n_steps=50") as process:
        wait_for_snapshot(process)
        for _ in range(120):
            time.sleep(options.minutes / 2)
            require(process.poll() is None, "the run ended by itself")
            sizes.append(sum(map(own_bytes, family())) / 1e6)
        process.terminate()
        wait_for_end(process)
    quarters = [sorted(sizes[start : start + 30])[15] for start in range(0, 120, 30)]
    medians = ", ".join(f"{each:.1f}" for each in quarters)
    seen = f"{options.minutes:g} minutes, {whole_snapshot():,} env steps. Median MB by quarter: {medians}"
    require(quarters[-1] <= 1.01 * quarters[1], f"memory grew by over 1% after replay was full. {seen}")
    return seen


CHECKS = {"kills": kills, "full-disk": full_disk, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(CHECKS)}; all by default")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the victims and the moments")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CHECKS]:
        parser.error(f"no check {unknown[0]!r}: choose from {', '.join(CHECKS)}")
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.names or CHECKS:
        if name != "memory" and not options.inside:  # With mounts that only this benchmark sees.
            again = [sys.executable, "-m", "benchmarks.faults", "--inside", name]
            again += [f"--kills={options.kills}", f"--seed={options.seed}"]
            if status := subprocess.call(["unshare", "--map-root-user", "--mount", *again]):
                sys.exit(status)
            continue
        print(name)
        start = os.getcwd()
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                results = {"seen": CHECKS[name](options), "passes": True}
            except Failure as failure:
                results = {"seen": str(failure), "passes": False}
                print(Path("errors.txt").read_text()[-3000:], file=sys.stderr)
            os.chdir(start)
        records.record("faults", name, results)
        print(f"  {'ok' if results['passes'] else 'FAILED'}: {results['seen']}")
        if not results["passes"]:
            sys.exit(1)


if __name__ == "__main__":
    main()
