"""A stand-in for a rank, small enough for 64 to fit on one machine. It moves the probe's counters as training would."""

import os
import time

from _healrun_probe.protocol.counters import Counter
from _healrun_probe.runtime import ranks
from _healrun_probe.runtime.counters import counters

ranks.announce(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
with open("steps.log", "a", buffering=1) as log:
    while True:
        for counter in Counter.BATCHES, Counter.BACKWARDS, Counter.STEPS:
            counters.counts[counter] += 1
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            print(os.getpid(), time.time(), file=log)
        time.sleep(0.1)
