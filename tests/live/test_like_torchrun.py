"""The same command under healrun and under the real torchrun."""

import json
import re
import sys

import pytest

from harness import HEALRUN, QUICK_TORCH, TORCHRUN, TRAIN, free_port, write

SHOW = """
    import json, os, sys
    seen = {"env": dict(os.environ), "argv": sys.argv, "path": sys.path[1:], "name": __name__}
    json.dump(seen, open(f"seen{os.environ['RANK']}.json", "w"))
"""
# These name a port, a folder or a process of the launcher's own choosing.
OWN_CHOICE = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE", "TEST_TAG"}
OWN_CHOICE |= {"XDG_STATE_HOME", "PWD"}


@pytest.fixture
def both(start, tmp_path):
    def both(words, source, env=None, launchers=(HEALRUN, TORCHRUN)):
        jobs = []
        for name, launcher in zip(("ours", "theirs"), launchers, strict=True):
            write(tmp_path / name / "show.py", source)
            jobs.append(start(words.format(port=free_port()), tmp_path / name, env=env, launcher=launcher))
        return jobs

    return both


def test_a_script_is_not_changed_by_being_watched(both):
    source = "import sys; sys.stdout = open('seen', 'w', buffering=1)\n" + TRAIN.with_name("observed.py").read_text()
    jobs = [job.succeeds() for job in both("--standalone show.py", source)]
    ours, theirs = ((job.folder / "seen").read_text() for job in jobs)
    assert ours == theirs and len(ours.splitlines()) == 12
    for pattern, field in ("epoch_*", "st_ctime_ns"), ("run_*", "st_ctime_ns"), ("run_*", "st_mtime_ns"):
        times = [getattr(path.stat(), field) for path in sorted(jobs[0].folder.glob(pattern))]
        assert len(times) == 5 and times == sorted(set(times))


def seen_by_rank_1(job):
    return json.loads((job.succeeds().folder / "seen1.json").read_text())


@pytest.mark.parametrize(
    "words, env",
    [
        ("--nproc_per_node=2 --master_port {port} --rdzv_id=x show.py --nnodes 7 'a b' 'r${{local_rank}}' -h", {}),
        ("--nproc-per 2 --master-port {port} --rol coach --max-r 3 --virtual-local-rank show.py", {}),
        (
            f"--rdzv-endpoint 127.0.0.1:{{port}} --no-python {sys.executable} show.py",
            {"PET_NPROC_PER_NODE": "2", "PET_ROLE": "pet", "OMP_NUM_THREADS": "3"},
        ),
        ("--nproc-per-node 2 --master-port {port} --run-path show.py a", {}),
    ],
)
def test_ranks_see_the_same(both, words, env):
    ours, theirs = map(seen_by_rank_1, both(words, SHOW, env))
    assert set(ours["env"]) - set(theirs["env"]) == {"PYTHONPATH", "_HEALRUN_PLAN"}
    for name in set(theirs["env"]) - OWN_CHOICE:
        assert ours["env"][name] == theirs["env"][name], name
    assert (ours["argv"], ours["name"]) == (theirs["argv"], theirs["name"])
    assert "--run-path" in words or ours["path"] == theirs["path"]


@pytest.mark.parametrize("flag, first", [("", "--local-rank=1"), ("--use_env", "x")])
def test_launch_stands_in_for_the_old_launcher(both, flag, first):
    old_launcher = [sys.executable, "-c", f"{QUICK_TORCH}; import torch.distributed.launch as old; old.main()"]
    launchers = [*HEALRUN, "launch"], old_launcher
    ours, theirs = map(seen_by_rank_1, both(f"--nproc_per_node 2 {flag} show.py x", SHOW, launchers=launchers))
    assert ours["argv"] == theirs["argv"]
    assert ours["argv"][1] == first


def test_launch_spells_local_rank_as_the_ranks_torch_does(start, tmp_path):
    write(tmp_path / "old/torch/__init__.py", "")
    write(tmp_path / "old/torch/version.py", "__version__ = '1.12.1+cu113'")
    write(tmp_path / "show.py", SHOW)
    job = start("launch --nproc_per_node 2 show.py", env={"PYTHONPATH": str(tmp_path / "old")})
    assert seen_by_rank_1(job)["argv"] == ["show.py", "--local_rank=1"]


def test_logs_have_the_same_layout_and_content(both):
    source = """
        import os, sys
        for stream in sys.stdout, sys.stderr:
            stream.write(f"apple, {stream.name} {os.environ['RANK']}\\npear\\n")
    """
    words = "--nproc-per-node 3 --log-dir logs -t 0:3,1:1 -r 2:2 --local-ranks-filter 0,2 "
    words += "--duplicate-stdout-filters apple,, show.py"

    def logs(job):
        (root,) = (job.succeeds().folder / "logs").iterdir()
        files = {str(path.relative_to(root)): path.is_file() and path.read_text() for path in root.rglob("*")}
        return files, sorted(line for line in job.console.splitlines() if re.search("apple|pear", line))

    ours, theirs = map(logs, both(words, source))
    assert ours == theirs
    assert ours[0]["attempt_0/filtered_stdout.log"] == "[default0]:apple, <stdout> 0\n"


def test_the_recorded_error_is_passed_on(both):
    source = f"""
        {QUICK_TORCH}
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: 1 / 0)()
    """
    for job in both("--log-dir logs show.py", source, {"TORCHELASTIC_ERROR_FILE": "agent.json"}):
        error = json.loads((job.fails().folder / "agent.json").read_text())["message"]
        assert (error["message"], error["errorCode"]) == ("ZeroDivisionError: division by zero", 1)
        assert len(list(job.folder.glob("logs/*/attempt_0/0/error.json"))) == 1


def test_a_module_runs_under_python_exec(start, tmp_path):
    write(tmp_path / "package/show.py", SHOW)
    write(tmp_path / "python", f'#!/bin/sh\nCHOSEN=yes exec {sys.executable} "$@"').chmod(0o755)
    seen = seen_by_rank_1(start("--nproc-per-node 2 -m package.show", env={"PYTHON_EXEC": "./python"}))
    assert (seen["env"]["CHOSEN"], seen["name"]) == ("yes", "__main__")


def test_a_logs_specs_plug_in_decides_where_output_goes(run, tmp_path):
    write(tmp_path / "site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    write(tmp_path / "site/mine-1.dist-info/entry_points.txt", "[torchrun.logs_specs]\nmine = mine:Specs")
    plug_in = """
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest
        class Specs(DefaultLogsSpecs):
            def reify(self, envs):
                return LogsDest(stdouts={0: "chosen.log"})
    """
    write(tmp_path / "site/mine.py", plug_in)
    run("print('hello')", "--logs-specs mine --log-dir logs", env={"PYTHONPATH": "site"}).succeeds()
    assert (tmp_path / "chosen.log").read_text() == "hello\n"


def test_an_existing_sitecustomize_still_runs(run, tmp_path):
    write(tmp_path / "site/sitecustomize.py", "MARK = 'theirs'")
    job = run("import sys; print(sys.modules['sitecustomize'].MARK)", env={"PYTHONPATH": "site"}).succeeds()
    assert job.console.splitlines()[1:] == ["theirs"]


@pytest.mark.parametrize(
    "words, complaint",
    [
        ("--nproc-per-nodes 2 ok.py", "did you mean --nproc-per-node?"),
        ("missing.py", "'missing.py' does not exist"),
        ("-m missing", "no module named 'missing'"),
        ("--no-python ok.py", "is not executable"),
        ("--resume-arg '--from {chekpoint}' ok.py", "{chekpoint} is not one of"),
        ("--nnodes 2 --node-rank 2 ok.py", "must be below 2"),
        ("--log-dir ok.py ok.py", "cannot use --log-dir"),
        ("--logs-specs absent ok.py", "no such entry point"),
        ("--nproc-per-node 0 ok.py", "expected 1 or more"),
        ("--standalone", "no script given"),
        ("report", "no job has a record"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_code_2(start, tmp_path, words, complaint):
    write(tmp_path / "ok.py", "")
    (line,) = start(words).exits(2).console.splitlines()
    assert complaint in line
    assert not (tmp_path / ".healrun").exists()


def test_a_shell_script_saved_with_crlf_is_explained(start, tmp_path):
    (tmp_path / "go.sh").write_bytes(b"#!/bin/sh\r\necho hello\r\n")
    (tmp_path / "go.sh").chmod(0o755)
    assert start("--no-python ./go.sh").exits(2).says("Windows line break")
