"""Tries the scripts of many seeds, and counts how they ended."""

import collections
import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

from . import launch
from .judge import HEALED, judge
from .traits import Traits, draw


@dataclasses.dataclass
class Trial:
    """A trial is one seed's script, the fault that it met, and how the job was judged."""

    seed: int
    traits: Traits
    fault: str
    verdict: str
    reason: str = ""

    @property
    def is_missed(self):
        return self.verdict == "stopped" and self.traits.can_resume


def try_seed(seed, folder):
    traits = draw(seed)
    oracle = launch.under_torchrun(traits, folder)
    fault = launch.draw_fault(seed, oracle)
    return Trial(seed, traits, fault, *judge(traits, oracle, launch.under_healrun(traits, folder, fault, oracle)))


def try_seeds(seeds, folder, at_once):
    def work(seed):
        trial = try_seed(seed, place := folder / f"script-{seed}")
        if trial.verdict == "wrong" or trial.is_missed:
            what = f"WRONG: {trial.reason}" if trial.reason else "stopped, though it can resume"
            again = f"make soak SOAK='--seed {seed} --scripts 1 --faults 0 --calm 0'"
            lines = [f"script {seed}: {what}", trial.traits, f"fault: {trial.fault}", f"its files: {place}"]
            print("\n  ".join(map(str, [*lines, f"again: {again}"])))
        else:
            print(f"script {seed}: {trial.verdict} after {trial.fault}")
            shutil.rmtree(place)
        return trial

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, seeds))


def summarise(trials):
    """Returns the closing lines, and whether the trials pass."""
    counts = collections.Counter(trial.verdict for trial in trials)
    able = [trial for trial in trials if trial.traits.can_resume]
    healed = sum(trial.verdict in HEALED for trial in able)
    grades = ", ".join(f"{counts[grade]} {grade}" for grade in HEALED)
    lines = [
        f"{len(trials)} scripts: {sum(counts[grade] for grade in HEALED)} healed ({grades}), "
        f"{counts['stopped']} stopped, {counts['wrong']} wrong",
        f"{healed} of the {len(able)} that can resume were healed" + (f" ({healed / len(able):.0%})" if able else ""),
        f"wrong seeds: {[trial.seed for trial in trials if trial.verdict == 'wrong'] or 'none'}",
    ]
    return "\n".join(lines), not counts["wrong"] and 10 * healed >= 9 * len(able)
