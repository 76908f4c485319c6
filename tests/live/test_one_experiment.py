"""Other launchers inside the job, other ways to configure it, and that a healthy job is not disturbed."""

import shlex
import sys

import pytest

from harness import IMPORT_TORCH, KILL_AT_10, TORCHRUN, TRAIN, write

FAILS_ONCE = """
    import os
    if not os.path.exists("failed"):
        open("failed", "w")
        os.kill(os.getpid(), 9)
"""


def test_a_torchrun_in_a_shell_wrapper_neither_restarts_nor_hides_the_failure(start, tmp_path, clean):
    write(tmp_path / "changes.py", KILL_AT_10, "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'")
    torchrun = shlex.join([sys.executable, "-m", "torch.distributed.run"])
    wrapper = f'test -z "$RANK" && {torchrun} --max-restarts 3 --nproc-per-node 2 {TRAIN} "$@" | tee log'
    write(tmp_path / "dist_train.sh", wrapper)
    job = start("exec -- bash dist_train.sh").succeeds()
    assert (job.result["weights"], job.steps.count(8), job.failures) == (clean, 1, [("killed", 1)])


def test_hydra_keeps_its_folder_and_takes_a_resume_arg(run, tmp_path):
    write(tmp_path / "conf.yaml", "resume: null\nhydra:\n  run:\n    dir: ${new_folder:}\n  job:\n    chdir: true")
    source = f"""
        {IMPORT_TORCH}
        import hydra, omegaconf, os, tempfile
        os.makedirs("runs", exist_ok=True)
        omegaconf.OmegaConf.register_new_resolver("new_folder", lambda: tempfile.mkdtemp(dir="runs"))
        @hydra.main(config_path=".", config_name="conf", version_base=None)
        def main(config):
            net = torch.nn.Linear(2, 2)
            if config.resume:
                net.load_state_dict(torch.load(config.resume))
            net(torch.ones(2)).sum().backward()
            torch.save(net.state_dict(), "model.pt")
            if not config.resume:
                os.kill(os.getpid(), 9)
        main()
    """
    job = run(source, "--resume-arg resume={checkpoint}").succeeds()
    (folder,) = (tmp_path / "runs").iterdir()
    assert job.attempts[1]["resumed_from"] == str(folder / "model.pt")


def test_trailing_key_value_pairs_reach_a_remainder(train, clean):
    pairs = """
        def add_options(parser): parser.add_argument("opts", nargs=argparse.REMAINDER)
        def load(): return torch.load(args.opts[3]) if args.opts[2:3] == ["MODEL.WEIGHTS"] else None
    """
    job = train(KILL_AT_10, pairs, flags="--resume-arg 'MODEL.WEIGHTS {checkpoint}'", args="SEED 1").succeeds()
    assert (job.result["weights"], job.steps.count(8)) == (clean, 1)


def test_a_restart_continues_the_wandb_run(run, tmp_path):
    source = "    import wandb\n    print('run id', wandb.init(project='test').id)" + FAILS_ONCE
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    first, second = (line for line in run(source, env=env).succeeds().console.splitlines() if line.startswith("run id"))
    assert first == second


@pytest.mark.parametrize("flags, code", [("", 0), ("--strict", 1)])
def test_files_that_changed_since_the_start_are_named(train, tmp_path, flags, code):
    for name in "config.yaml", "state.json", "helper.py":
        write(tmp_path / name, "")
    edited = """
        import subprocess
        sys.path.insert(0, ".")
        import helper
        open("config.yaml").read(), open("state.json").read()
        def after_step():
            open("state.json", "w").write(str(step))
            if step == 10 and once():
                subprocess.run("echo 'lr: 1' > config.yaml; echo pass > helper.py", shell=True)
                die()
    """
    waits = "def after_epoch(): time.sleep(1 * (epoch == 0))"
    job = train(edited, waits, flags=flags).exits(code)
    assert job.says("config.yaml, helper.py") and not job.says("state.json changed") and not job.says(", state.json")


def test_each_edit_of_the_same_file_is_warned_of(train, tmp_path):
    write(tmp_path / "helper.py", "")
    edited = """
        import subprocess
        sys.path.insert(0, ".")
        import helper
        def after_step():
            if step in (6, 10) and once(step):
                subprocess.run(f"echo pass >> helper.py", shell=True)
                die()
    """
    job = train(edited).succeeds()
    assert job.remedies == [["edited_files", "resume"], ["resume"]]
    assert job.says("ALTERED by edited_files: the restart will run with files that changed since the job began: helper")


@pytest.mark.parametrize("when", ["before its import", "after its import"])
def test_strict_notices_a_module_that_was_edited_before_the_first_step(train, tmp_path, when):
    write(tmp_path / "helper.py", "RATE = 1")
    waits = """
        Path("ready").touch()
        while not Path("edited").exists():
            time.sleep(0.02)
    """
    imports = "sys.path.insert(0, '.')\nimport helper"
    job = train(*((waits, imports) if when == "before its import" else (imports, waits)), KILL_AT_10, flags="--strict")
    job.wait_for_files("ready")
    write(tmp_path / "helper.py", "RATE = 2")
    (tmp_path / "edited").touch()
    assert job.fails().says("helper.py changed since the job began")


def test_strict_lets_the_job_write_code_of_its_own(train, clean):
    generates = """
        Path("generated.py").write_text(f"PID = {os.getpid()}")
        sys.path.insert(0, ".")
        import generated
    """
    assert train(generates, KILL_AT_10, flags="--strict").succeeds().result["weights"] == clean


def test_torch_compile_sees_no_difference_and_steps_are_still_counted(train, tmp_path):
    compiled = """
        graphs = []
        def backend(graph, inputs): return graphs.append(graph) or graph
        @torch.compile(backend=backend)
        def whole_step(x, y):
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        def train_on(x, y): return whole_step(x, y) or True
        def after_epoch():
            breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
            Path("compiled").write_text(f"{len(graphs)} graphs, {breaks} breaks")
    """
    ours, theirs = train(compiled), train(compiled, folder=tmp_path / "theirs", launcher=TORCHRUN)
    assert (ours.succeeds().folder / "compiled").read_text() == (theirs.succeeds().folder / "compiled").read_text()
    assert (ours.result, ours.attempts[0]["step"]) == (theirs.result, 16)


def test_comm_hooks_copies_pickles_and_signal_handlers_work_as_before(train, clean):
    ordinary = """
        import copy, pickle, threading
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        caught = []
        signal.signal(signal.SIGALRM, lambda *_: caught.append(1))
        def wrap(net):
            model = DistributedDataParallel(net)
            model.register_comm_hook(None, allreduce_hook)
            return model
        def after_epoch():
            everything = (model, optimizer, loader.dataset, os.listdir, torch.save)
            assert b"healrun" not in pickle.dumps(copy.deepcopy(everything))
            os.kill(os.getpid(), signal.SIGALRM)
            while len(caught) <= epoch:
                time.sleep(0.01)
            assert threading.enumerate() == [threading.main_thread()]
    """
    job = train(ordinary).succeeds()
    assert (job.result["weights"], len(job.said)) == (clean, 1)
