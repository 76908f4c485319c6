"""Ranks that start from a standby. A library in a folder named site-packages stands for an installed one."""

import json
import os

import psutil
import pytest

from harness import PATIENCE, wait_for, write

pytestmark = pytest.mark.usefixtures("with_standbys")

LIBRARY = """
    import os, sys
    SETTING = os.environ.get("SET_BY_SCRIPT")
    os.environ["SET_BY_LIBRARY"] = "yes"
    print("the library says hello", file=sys.stderr)
"""
# It notes what it can see of its own start. Its first attempt waits at step 6, and fails once the test says so.
WITNESS = """
    import random, traceback
    with open(f"ran-{os.environ['RANK']}", "a") as ran:
        print(os.getpid(), file=ran)
    before = {name: value for name, value in os.environ.items() if name not in ("SET_BY_LIBRARY", "_HEALRUN_PLAN")}
    os.environ["SET_BY_SCRIPT"] = "yes"
    import library
    seen = {
        "argv": sys.argv, "path": sys.path, "environment": before, "setting": library.SETTING,
        "library": os.environ["SET_BY_LIBRARY"], "main": [__name__, __file__, str(__spec__)],
        "stack": [frame.name for frame in traceback.extract_stack()], "files": sorted(os.listdir("/proc/self/fd"))[:3],
        "threads": sorted({os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}),
        "nice": os.nice(0), "oom": open("/proc/self/oom_score_adj").read(), "leads": os.getsid(0) == os.getpid(),
        "seeds": [random.random(), torch.initial_seed()],
    }
    def fail():
        die()
    def after_step():
        seen["finders"] = [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path]
        Path(f"seen-{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ['RANK']}").write_text(json.dumps(seen))
        if step == 6 and not Path("go").exists():
            while not Path("go").exists():
                time.sleep(0.02)
            fail() if last_rank() else time.sleep(600)
"""


@pytest.fixture
def held(train, tmp_path):
    def held(*changes, library=LIBRARY, **options):
        write(tmp_path / "site-packages" / "library.py", library)
        return train(WITNESS, *changes, env={"PYTHONPATH": f"{tmp_path}/site-packages:{tmp_path}"}, **options)

    return held


def events(job):
    lines = [line for path in job.folder.glob(".healrun/*/journal-*") for line in path.read_text().split("\n")[:-1]]
    return [event for event in map(json.loads, lines) if event["event"] == "standbys"]


def standbys(job, count=1):
    wait_for(lambda: any(event.get("ready") == count for event in events(job)), "the standbys")
    ranks = [int(path.read_text()) for path in job.folder.glob("ran-*")]
    return [
        p for p in psutil.Process(job.process.pid).children() if "train.py" in p.cmdline()[2] and p.pid not in ranks
    ]


def go(job):
    (job.folder / "go").touch()
    return job.succeeds()


def seen(job, attempt, rank=0):
    return json.loads((job.folder / f"seen-{attempt}-{rank}").read_text())


def test_a_rank_from_a_standby_cannot_be_told_from_a_cold_one(held, clean):
    job = held(ranks=2, flags="--resume-arg '--resume {checkpoint}' --tee 2 --log-dir logs")
    waiting = standbys(job, 2)
    assert [os.sched_getscheduler(process.pid) for process in waiting] == [os.SCHED_BATCH] * 2
    assert job.console.count("says hello") == 2
    assert (go(job).attempts[1]["from_standby"], job.result["weights"]) == (2, clean)
    assert int((job.folder / "ran-1").read_text().split()[1]) in [process.pid for process in waiting]
    assert "says hello" in next(job.folder.glob("logs/*/attempt_1/1/stderr.log")).read_text()

    cold, warm = seen(job, 0, 1), seen(job, 1, 1)
    assert warm.pop("argv") == [*cold.pop("argv"), "--resume", str(job.out / "epoch_0.pt")]
    assert len({seed for each in (cold, warm, seen(job, 1, 0)) for seed in each.pop("seeds")}) == 6
    differing = {name for name, _ in cold.pop("environment").items() ^ warm.pop("environment").items()}
    assert differing - {"MASTER_PORT"} == {"TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"}
    assert warm == cold
    assert job.processes() == []


def test_a_standby_never_runs_the_users_code_even_if_a_library_imports_it(held, tmp_path):
    write(tmp_path / "plug_in.py", "open('imports', 'a').write('x')")
    job = held(library=f"{LIBRARY}\n    import plug_in")
    standbys(job)
    assert (tmp_path / "imports").read_text() == "x"
    assert (go(job).attempts[1]["from_standby"], (tmp_path / "imports").read_text()) == (1, "xx")


@pytest.mark.parametrize(
    "before, does, expected",
    [
        ("import base; base.f = lambda: 'patched'", "from base import f; VALUE = f()", "patched"),
        ("import random; random.seed(0)", "import random; VALUE = round(random.random(), 3)", 0.844),
        ("sys.path.insert(0, 'newer/site-packages')", "VALUE = 'old'", "new"),
    ],
)
def test_what_the_script_does_before_an_import_still_comes_first(held, tmp_path, before, does, expected):
    write(tmp_path / "site-packages" / "base.py", "def f(): return 'unpatched'")
    write(tmp_path / "site-packages" / "late.py", does)
    if expected == "new":
        write(tmp_path / "newer" / "site-packages" / "late.py", "VALUE = 'new'")
    job = held(before, f"import late; assert late.VALUE == {expected!r}")
    standbys(job)
    assert [attempt["from_standby"] for attempt in go(job).attempts] == [0, 1]


def test_a_standby_stops_short_of_a_library_that_would_start_cuda(held, tmp_path):
    starts_cuda = """
        import os, torch
        SETTING = os.environ["SET_BY_LIBRARY"] = "yes"
        try:
            torch.cuda.init()
        except Exception:
            open("tried", "a").write("x")
    """
    job = held(library=starts_cuda)
    standbys(job)
    assert (tmp_path / "tried").read_text() == "x"


@pytest.mark.parametrize("why", ["it died", "a remedy", "an edit"])
def test_a_rank_starts_cold_when_its_standby_will_not_do(held, tmp_path, clean, why):
    needs_a_variable = "def fail(): raise RuntimeError('CUDA error: device-side assert triggered')"
    (tmp_path / "own.py").touch()
    job = held(needs_a_variable if why == "a remedy" else "import own")
    (standby,) = standbys(job)
    if why == "it died":
        standby.kill()
    if why == "an edit":
        write(tmp_path / "own.py", "# changed")
    assert (go(job).attempts[1]["from_standby"], job.result["weights"]) == (0, clean)


def test_standbys_are_the_first_thing_given_up_for_memory(held):
    grows = """
        def fail():
            hoard = bytearray(b"x") * (900 << 20)
            while not Path("enough").exists():
                time.sleep(0.02)
    """
    job = held(grows, flags="--memory-limit 1250M")
    (standby,) = standbys(job)
    (job.folder / "go").touch()
    wait_for(lambda: not standby.is_running(), "the standby to go")
    (job.folder / "enough").touch()
    assert job.succeeds().failures == []


@pytest.mark.parametrize("flags, wanted", [("", True), ("--no-standby", False), ("--max-restarts 0", False)])
def test_there_is_a_standby_only_where_one_is_wanted(train, flags, wanted):
    counts = f"""
        import psutil
        def has_standby():
            return sum(__file__ in process.cmdline() for process in psutil.Process().parent().children()) > 1
        def after_step():
            deadline = time.monotonic() + {PATIENCE if wanted else 3}
            while step == 2 and not has_standby() and time.monotonic() < deadline:
                time.sleep(0.02)
            assert step != 2 or has_standby() == {wanted}
    """
    assert train(counts, flags=flags).succeeds().failures == []


def test_a_library_that_parses_arguments_as_it_is_imported_still_gets_the_plans_values(held, tmp_path):
    parses = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--resume", default="")
        RESUME = parser.parse_known_args()[0].resume
    """
    write(tmp_path / "site-packages" / "parses.py", parses)
    job = held("import parses\nPath('resume').write_text(parses.RESUME)")
    standbys(job)
    assert go(job).attempts[1]["from_standby"] == 1
    assert (tmp_path / "resume").read_text() == str(job.out / "epoch_0.pt")


def test_a_tool_that_a_library_starts_in_a_standby_runs_as_anywhere(held, tmp_path):
    starts_a_tool = """
    import subprocess
    code = subprocess.call([sys.executable, "-c", "import argparse; argparse.ArgumentParser().parse_args()"])
    open("codes", "a").write(str(code))
    """
    standbys(held(library=LIBRARY + starts_a_tool))
    assert (tmp_path / "codes").read_text() == "00"


def test_a_library_that_loads_tensors_as_it_is_imported_is_imported_by_the_standby(held, tmp_path):
    loads = """
    import io, torch
    torch.save(torch.ones(1), constants := io.BytesIO())
    torch.load(io.BytesIO(constants.getvalue()))
    open("loaded", "a").write("x")
    """
    standbys(held(library=LIBRARY + loads))
    assert (tmp_path / "loaded").read_text() == "xx"
