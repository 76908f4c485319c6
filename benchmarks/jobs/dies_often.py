"""Trains with a loader worker and saves. Once its standby is ready it notes what the supervisor holds, and dies."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import torch

# The optimizer would import torch's compiler, which only makes the benchmark twice as long.
torch._dynamo = sys.modules["torch._dynamo"] = mock.MagicMock(disable=lambda function, *_, **__: function)

net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

(journal,) = Path().glob(".healrun/*/journal-*")
seen = journal.stat().st_size
for step, batch in enumerate(torch.utils.data.DataLoader(torch.zeros(10_000, 4), num_workers=1)):
    net(batch).sum().backward()
    optimizer.step()
    time.sleep(0.05)
    if step % 10 == 2:
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    if step % 10 == 9 and b'"ready": 1' in journal.read_bytes()[seen:]:
        supervisor = psutil.Process().parent()
        held = {"RSS (MiB)": supervisor.memory_info().rss / 2**20, "open files": supervisor.num_fds()}
        with open("supervisor.log", "a") as log:
            print(json.dumps({**held, "threads": supervisor.num_threads()}), file=log)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == sys.argv[1]:
            break
        os.kill(os.getpid(), signal.SIGKILL)
