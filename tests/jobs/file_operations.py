"""Does many things to its checkpoints, and writes down what came of each. It trains a step before each save."""

import errno
import glob
import io
import json
import os
import posix
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import safetensors.torch
import torch

weight = torch.nn.Parameter(torch.zeros(64))
CASES = []


def step():
    weight.sum().backward()
    weight.data += 1


def save(target):
    step()
    torch.save({"model": {"weight": weight.data}}, target)


def value(source):
    data = Path(source).read_bytes() if isinstance(source, str) else source
    return torch.load(io.BytesIO(data))["model"]["weight"][0].item()


def case(function):
    CASES.append(function)


@case
def renames_a_folder_onto_an_emptied_one():
    os.mkdir("current")
    for _ in range(3):
        os.mkdir("new")
        save("new/a.pt")
        for name in os.listdir("current"):
            os.remove(f"current/{name}")
        os.replace("new", "current")
    return value("current/a.pt")


@case
def renames_a_folder_onto_a_full_one():
    for name in "one", "two":
        os.mkdir(name)
        save(f"{name}/a.pt")
    os.rename("one", "two")


@case
def saves_through_one_handle():
    with open("a.pt", "wb") as file:
        for _ in range(3):
            file.seek(0)
            file.truncate()
            save(file)
    return value("a.pt")


@case
def reads_the_new_bytes_through_an_old_handle():
    save("a.pt")
    with open("a.pt", "rb") as file:
        save("a.pt")
        return value(file.read())


@case
def has_a_reader_in_another_process():
    save("a.pt")
    with open("a.pt", "rb") as file:
        copies = "import os, sys; os.read(int(sys.argv[1]), 1); os.write(1, os.read(0, 99999))"
        wait, go = os.pipe()
        words = [sys.executable, "-S", "-c", copies, str(wait)]
        reader = subprocess.Popen(words, stdin=file, stdout=subprocess.PIPE, pass_fds=[wait])
    save("a.pt")
    os.write(go, b"!")
    return value(reader.communicate()[0])


@case
def writes_through_an_old_handle():
    save("a.pt")
    with open("a.pt", "r+b") as file:
        save("a.pt")
        file.write(b"changed")
    return Path("a.pt").read_bytes()[:7].decode()


@case
def changes_a_part():
    for name in "abcd":
        save(f"{name}.pt")
    with open("a.pt", "ab") as file:
        file.write(b"more")
    with open("b.pt", "r+b") as file:
        file.write(b"other")
    os.truncate("c.pt", 10)
    os.truncate("d.pt", 0)


@case
def has_links_of_its_own():
    save("a.pt")
    os.link("a.pt", "b.pt")
    os.symlink("b.pt", "c.pt")
    seen = []
    for name in "a.pt", "b.pt", "c.pt":
        save(name)
        seen.append([value("a.pt"), value("b.pt"), os.path.samefile("a.pt", "b.pt")])
    return seen


@case
def creates_exclusively():
    save("a.pt")
    os.open(os.path.abspath("a.pt"), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_TRUNC)


@case
def opens_the_same_name_in_another_folder():
    save("a.pt")
    os.mkdir("other")
    os.close(os.open("a.pt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=os.open("other", os.O_RDONLY)))


@case
def fails_before_it_opens_the_file():
    step()
    safetensors.torch.save_file({"weight": weight.data}, "a.safetensors")
    safetensors.torch.save_file({"weight": weight.data, "no tensor": 1}, "a.safetensors")


@case
def keeps_the_mode():
    save("a.pt")
    os.chmod("a.pt", 0o640)
    save("a.pt")


@case
def removes_and_moves_folders():
    for folder in "a/b/c", "d/e", "f", "g":
        os.makedirs(folder)
        save(f"{folder}/a.pt")
    os.remove("a/b/c/a.pt")
    os.removedirs("a/b/c")
    shutil.copytree("d", "copy")
    shutil.rmtree("d")
    shutil.move("f", "copy")
    save("copy/f/a.pt")
    os.rmdir("g")


@case
def lists():
    save("a.pt")
    return [
        os.listdir(),
        posix.listdir("."),
        [os.fsdecode(name) for name in os.listdir(b".")],
        os.listdir(os.open(".", os.O_RDONLY)),
        [entry.name for entry in os.scandir()],
        list(os.walk(".")),
        [found[:3] for found in os.fwalk(".")],
        glob.glob(".*"),
        [str(path) for path in (*Path().iterdir(), *Path().rglob("*"))],
    ]


def backups():
    found = subprocess.run(["find", ".", "-name", "*.spare"], capture_output=True, text=True).stdout.split()
    for path in found:
        try:
            yield Path(path).read_bytes()
        except FileNotFoundError:  # it has just been released
            continue


def is_whole(data):
    try:
        value(data) if data.startswith(b"PK") else safetensors.torch.load(data)
    except Exception:
        return False
    return not data.endswith(b"more")


def outcome(function):
    os.mkdir(function.__name__)
    os.chdir(function.__name__)
    try:
        result = function()
    except (OSError, ValueError) as error:
        result = errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)
    files = {
        str(path): [path.stat().st_mode, path.is_file() and zlib.crc32(path.read_bytes())] for path in Path().rglob("*")
    }
    damaged = sum(not is_whole(data) for data in backups())
    os.chdir("..")
    return {"result": result, "files": files, "damaged backups": damaged}


Path("result.json").write_text(json.dumps({function.__name__: outcome(function) for function in CASES}))
