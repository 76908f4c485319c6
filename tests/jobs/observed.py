"""Does ordinary things that a careless observer would change, and prints what comes of them."""

import collections
import fcntl
import gc
import glob
import inspect
import io
import os
import pickle
import random
import subprocess
import sys
import time
import weakref

import torch
from torch.utils.data import DataLoader

POINTS = torch.arange(64.0).reshape(16, 4) / 64


def train(batches):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = train.optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def a_sampler_shuffles_to_count():
    class Buckets:
        def __init__(self):
            self.order = list(range(16))

        def __iter__(self):
            random.shuffle(self.order)
            return (self.order[first : first + 4] for first in range(0, 16, 4))

        def __len__(self):
            return sum(1 for _ in self)

    random.seed(0)
    return train(DataLoader(POINTS, batch_sampler=Buckets())).weight.tolist(), random.random()


def a_model_is_freed_after_its_loop():
    gc.disable()
    return weakref.ref(train(DataLoader(POINTS, 4)))() is None


def settings_are_taken_from_the_variables(rate=0.1):
    settings = vars()
    train([POINTS])
    return list(settings)


def a_helper_takes_the_variables(rate=0.1):
    settings = (lambda: sys._getframe(1).f_locals)()
    train([POINTS])
    return settings["rate"]


def options_are_filtered_by_a_signature():
    return inspect.getfullargspec(DataLoader).args, inspect.getfullargspec(torch.load).kwonlyargs


def a_saved_mapping_makes_the_keys_that_it_is_asked_for():
    settings = Settings(rate=1)
    torch.save({"model": train([POINTS]).state_dict(), "settings": settings}, "state.pt")
    torch.save(settings, io.BytesIO())
    return list(settings)


def a_saved_mapping_computes_its_values():
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return random.random()

        def __reduce__(self):
            return dict, ()

    random.seed(0)
    torch.save({"model": train([POINTS]).state_dict(), "lazy": Lazy(value=None)}, "state.pt")
    return random.random()


def python_closes_the_file():
    model = train([POINTS])
    pickle.dump(model.state_dict(), open("state.pkl", "wb"))  # noqa: SIM115
    return os.path.getsize("state.pkl") > 0


def a_lock_is_held_after_the_save():
    with open("locked.pt", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        torch.save(train([POINTS]).state_dict(), file)
        takes_it = "import fcntl; fcntl.lockf(open('locked.pt', 'ab'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return subprocess.run([sys.executable, "-I", "-c", takes_it], capture_output=True).returncode


def checkpoints_are_sorted_by_change_time():
    for number in range(5):
        torch.save(train([POINTS]).state_dict(), f"epoch_{number}.pt")
        train([POINTS])
        time.sleep(0.2)
    names = sorted(glob.glob("epoch_*.pt"))
    deadline = time.monotonic() + 10  # a busy supervisor may be at them just now
    while (order := sorted(names, key=os.path.getctime)) != names and time.monotonic() < deadline:
        time.sleep(0.05)
    return order


def a_file_error_is_handled():
    try:
        os.remove("long" * 100)
    except OSError as error:
        return error.errno


def each_save_has_a_folder():
    for number in range(5):
        os.mkdir(f"run_{number}")
        torch.save(train([POINTS]).state_dict(), f"run_{number}/model.pt")
        time.sleep(0.02)


class Settings(dict):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.setdefault(name, None)


class Program:
    end = sys.exit


for case in (
    a_sampler_shuffles_to_count,
    a_model_is_freed_after_its_loop,
    settings_are_taken_from_the_variables,
    a_helper_takes_the_variables,
    options_are_filtered_by_a_signature,
    a_saved_mapping_makes_the_keys_that_it_is_asked_for,
    a_saved_mapping_computes_its_values,
    python_closes_the_file,
    a_lock_is_held_after_the_save,
    checkpoints_are_sorted_by_change_time,
    a_file_error_is_handled,
    each_save_has_a_folder,
):
    print(case.__name__, case())
Program().end(0)
