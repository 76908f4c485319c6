"""The supervisor's memory and open files over many restarts of a real job, each a SIGKILL to its rank."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).parent / "jobs" / "dies_often.py"
WARM_UP = 10  # restarts, in which lazy imports and bounded caches fill
MOST_GROWTH = 1.05


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=100)
    restarts = parser.parse_args().restarts + WARM_UP
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "healrun", SCRIPT, str(restarts)]
        subprocess.run(command, cwd=folder, stderr=subprocess.DEVNULL, check=True)
        rows = [json.loads(line) for line in Path(folder, "supervisor.log").read_text().splitlines()]
        record = sum(map(os.path.getsize, Path(folder).glob(".healrun/*/journal-*")))
    first, last = rows[WARM_UP], rows[restarts]
    print(f"{'restarts':12}{WARM_UP:8}{restarts:8}   ratio")
    for name in first:
        print(f"{name:12}{first[name]:8.1f}{last[name]:8.1f}{last[name] / first[name]:8.3f}")
    print(f"record: {record / restarts / 1000:.1f} kB an attempt")
    sys.exit(any(last[name] > MOST_GROWTH * first[name] for name in first))


if __name__ == "__main__":
    main()
