"""Measures healrun beside torchrun, and beside ft_launcher and dlrover-run where they are installed.

The launchers take turns, so that a busy spell of the machine falls on all of them.
docs/design/performance.md has the method.
"""

import argparse
import collections
import itertools
import json
import math
import random
import statistics
import time
from pathlib import Path

from launchers import INSTALLED, Job, free_port, wait_for

MIB = 1 << 20
TIMEOUT = 5  # seconds, for torch's collectives under the others and for healrun's hangs
TARGETS = {
    "kill to next step, plain (s)": 0.03,
    "kill to next step, Trainer (s)": 0.03,
    "command to first step (s)": 0.70,
    "launcher's RSS (MiB)": 0.15,
    "step time (ms)": 1.01,
    "step time with 1,000 tensors (ms)": 1.01,
    "1 GB save over its own writing": 1.10,
    "1 GB save in place, 1.5 s apart (s)": 1.2,
}


def resume(launcher, *words):
    """healrun finds its own way."""
    return () if launcher == "healrun" else words


def kill_to_next_step(job):
    time.sleep(random.random())  # at any point between two saves
    old, killed_at = job.steps()[-1][0], time.time()
    job.kill_last_rank()
    return wait_for(lambda: next((at for pid, at in job.steps() if pid != old), None)) - killed_at


def plain(launcher):
    with Job(launcher, "plain.py", *resume(launcher, "--resume", "last.pt")) as job:
        job.settle()
        yield "command to first step (s)", job.steps()[0][1] - job.began
        first = len(job.steps())
        time.sleep(5)
        times = [at for _, at in job.steps()[first:]]
        yield "step time (ms)", 1000 * statistics.median(b - a for a, b in itertools.pairwise(times))
        yield "launcher's RSS (MiB)", job.process.memory_info().rss / MIB
        ranks = {int(path.read_text()) for path in job.folder.glob("pid-*")}
        others = [process for process in job.process.children(recursive=True) if process.pid not in ranks]
        standbys = [process for process in others if process.cmdline()[-1].endswith("plain.py")]
        yield "helpers' RSS (MiB)", sum(p.memory_info().rss for p in others if p not in standbys) / MIB
        for standby in standbys[:1]:
            yield "a standby's RSS (MiB)", standby.memory_info().rss / MIB
        yield "kill to next step, plain (s)", kill_to_next_step(job)


def cold(launcher):
    """healrun has no standbys for ranks that another program starts."""
    if launcher != "healrun":
        return
    ways = {
        "exec": ("plain.py", ["healrun", "exec", "--", "torchrun", "--standalone", "--nproc-per-node", "2"]),
        "mp.spawn": ("spawned.py", ["healrun"]),
    }
    for way, (script, through) in ways.items():
        with Job(launcher, script, through=through) as job:
            wait_for(lambda: len(job.steps()) > 45)
            yield f"kill to next step under {way} (s)", kill_to_next_step(job)


def bare(launcher):
    """This stands in healrun's column, beside its own time to the first step."""
    if launcher != "healrun":
        return
    ranks = 'for n in 0 1; do RANK=$n "$@" & done; wait'
    env = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", "OMP_NUM_THREADS=1"]
    with Job(launcher, "plain.py", through=[*env, "sh", "-c", ranks, "sh", "python"]) as job:
        yield "command to first step with no launcher (s)", wait_for(job.steps)[0][1] - job.began


def tensors(launcher):
    if launcher not in ("torchrun", "healrun"):
        return
    with Job(launcher, "plain.py", "--tensors", 1000, flags=["--no-standby"] * (launcher == "healrun")) as job:
        wait_for(lambda: len(job.steps()) > 100)
        times = [at for _, at in job.steps()[10:]]
        yield "step time with 1,000 tensors (ms)", 1000 * statistics.median(b - a for a, b in itertools.pairwise(times))


def trainer(launcher):
    if launcher not in ("torchrun", "healrun"):  # the others' environments have no transformers
        return
    with Job(launcher, "trainer.py", *resume(launcher, "--resume")) as job:
        job.settle()
        yield "kill to next step, Trainer (s)", kill_to_next_step(job)


def hooks(launcher):
    if launcher not in ("torchrun", "healrun"):  # the others put nothing in a rank
        return
    with Job(launcher, "hooks.py", ranks=1, flags=["--no-standby"] * (launcher == "healrun")) as job:
        job.process.wait()
        result = json.loads((job.folder / "result.json").read_text())
        yield "empty step (us)", result["step"] * 1e6
        yield "1 GB save (s)", result["save"]
        yield "1 GB save over its own writing", result["share"]


def saves(launcher):
    ways = {"in place": (), "by rename": ("--rename",)} if launcher in ("torchrun", "healrun") else {}
    for way, args in ways.items():
        with Job(launcher, "saves.py", *args, ranks=1, flags=["--no-standby"] * (launcher == "healrun")) as job:
            job.process.wait()
            yield f"1 GB save {way}, 1.5 s apart (s)", float((job.folder / "result.txt").read_text())


def cpu(launcher):
    flags = ["--no-standby"] * (launcher == "healrun")
    for steps, when in (20, ""), (2000, ", between saves"):
        with Job(launcher, "plain.py", "--steps", steps, ranks=8, flags=flags) as job:
            wait_for(lambda: len(job.steps()) > 45)
            yield f"launcher's CPU with 8 ranks{when} (% of a core)", 100 * job.cpu_share(10)


def goodput(launcher, epochs=20, pause=0.1):
    """The fault-free time is this same run's start-up, and each step once at the run's median pace."""
    schedule = random.Random(7)
    faults = zip((80 + 110 * n + schedule.randrange(20) for n in range(3)), ("kill", "hang", "kill"), strict=True)
    args = ("--epochs", epochs, "--pause", pause, *resume(launcher, "--resume", "last.pt", "--timeout", TIMEOUT))
    with Job(launcher, "plain.py", *args, flags=["--hang-timeout", str(TIMEOUT)] * (launcher == "healrun")) as job:
        for steps, fault in faults:
            wait_for(lambda: len(job.steps()) >= steps)  # noqa: B023
            job.kill_last_rank() if fault == "kill" else (job.folder / "hang").touch()
        assert job.process.wait() == 0
        times = [at for _, at in job.steps()]
        step = statistics.median(b - a for a, b in itertools.pairwise(times))
        start_up = times[0] - job.began
        yield "goodput", (start_up + 20 * epochs * step) / (times[-1] - job.began + step)


def scale(launcher):
    for ranks in (2, 8, 16, 32, 64) if launcher == "healrun" else ():
        with Job(launcher, "light.py", ranks=ranks) as job:
            wait_for(lambda: len(job.steps()) > 10)
            yield f"CPU with {ranks} light ranks (% of a core)", 100 * job.cpu_share(5)
            yield f"RSS with {ranks} light ranks (MiB)", job.process.memory_info().rss / MIB


MEASURES = {
    measure.__name__: measure for measure in (plain, cold, bare, tensors, trainer, hooks, saves, cpu, goodput, scale)
}
ONCE = (saves, cpu, goodput, scale)  # long, and each of many samples


def show(results):
    print(f"| Measure | {' | '.join(INSTALLED)} | Ratio | Target |\n" + "|---" * (len(INSTALLED) + 3) + "|")
    for name, by_launcher in results.items():
        medians = {launcher: statistics.median(values) for launcher, values in by_launcher.items()}
        cells = [
            f"{medians[each]:.4g}" + f" ({min(values):.4g} to {max(values):.4g})" * (len(values) > 1) if values else ""
            for each in INSTALLED
            for values in [by_launcher.get(each)]
        ]
        ratio = (
            f"{medians['healrun'] / medians['torchrun']:.3f}"
            if medians.get("torchrun") and "healrun" in medians
            else ""
        )
        print(f"| {name} | {' | '.join(cells)} | {ratio} | {TARGETS.get(name, '')} |")


def plot(results, path):
    from matplotlib import pyplot

    names = [name for name in TARGETS if name.startswith(("kill", "command")) and name in results]
    figure, axes = pyplot.subplots(figsize=(7.5, 2.8), layout="constrained")
    height = 0.8 / len(INSTALLED)
    for row, launcher in enumerate(INSTALLED):
        samples = [results[name][launcher] or [math.nan] for name in names]
        medians = [statistics.median(values) for values in samples]
        spread = [[abs(end(values) - m) for values, m in zip(samples, medians, strict=True)] for end in (min, max)]
        bars = axes.barh([n + row * height for n in range(len(names))], medians, height, xerr=spread, label=launcher)
        axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.set_yticks([n + 0.4 - height / 2 for n in range(len(names))], [name.removesuffix(" (s)") for name in names])
    axes.set_xlabel("seconds: median, and least to most")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(INSTALLED))
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an image file to draw the times in")
    args = parser.parse_args()
    results = collections.defaultdict(lambda: collections.defaultdict(list))
    for measure in (MEASURES[name] for name in args.measures or MEASURES):
        for _, launcher in itertools.product(range(1 if measure in ONCE else args.rounds), INSTALLED):
            for name, value in measure(launcher):
                results[name][launcher].append(value)
    show(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
