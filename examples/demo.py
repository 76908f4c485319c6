"""Trains train.py twice under healrun, kills a rank in the second run, and compares the final weights."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HEALRUN = [sys.executable, "-m", "healrun"]
TRAIN = Path(__file__).resolve().with_name("train.py")


def train(folder, out, kill_after=None):
    command = [*HEALRUN, "--nproc-per-node", "2", TRAIN, "--out", out]
    weights = None
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            if kill_after and line.startswith(kill_after):
                kill_after = None
                victim = next(p for p in psutil.Process(job.pid).children() if p.environ().get("RANK") == "1")
                print(f">>> kill -9 {victim.pid}   # rank 1", flush=True)
                victim.kill()
            if line.startswith("final weights"):
                weights = line
    return weights if job.returncode == 0 else None


with tempfile.TemporaryDirectory() as folder:
    print("=== An undisturbed run", flush=True)
    undisturbed = train(folder, "calm")
    print("\n=== The same run, with a rank killed on the way", flush=True)
    healed = train(folder, "broken", kill_after="epoch 3")
    print("\n=== healrun report", flush=True)
    subprocess.run([*HEALRUN, "report"], cwd=folder, check=True)

if not undisturbed or healed != undisturbed:
    sys.exit("\nThe two runs did NOT end with the same weights.")
print("\nBoth runs ended with the same weights, bit for bit.")
