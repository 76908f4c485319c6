"""What may be called healed: runs, the proof of a resume, the script's own errors, and the files left behind."""

import pickle
from pathlib import Path

import pytest
import torch

from harness import KILL_AT_10, TRAIN

# Two models in turn, 8 steps each. Only under --knows-fold does a resume go to the fold that saved.
FOLDS = f"""
    import argparse, json, sys
    sys.path.insert(0, {str(TRAIN.parent)!r})
    from train import die, nn, once, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    parser.add_argument("--style", choices=["knows_fold", "first_fold", "every_fold"])
    parser.add_argument("--kill-at", type=int)
    args = parser.parse_args()
    first_fold = torch.load(args.resume)["fold"] if args.resume and args.style == "knows_fold" else 0
    for fold in range(first_fold, 2):
        torch.manual_seed(fold)
        net = nn.Sequential(nn.Linear(4, 1))
        optimizer = torch.optim.Adam(net.parameters())
        done = 0
        if args.resume and (fold == first_fold or args.style == "every_fold"):
            state = torch.load(args.resume)
            net.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            done = state["step"]
        for step in range(done + 1, 9):
            optimizer.zero_grad()
            net(torch.arange(4.0) * step + fold).square().sum().backward()
            optimizer.step()
            print(8 * fold + step, file=open("steps.log", "a"))
            if step % 4 == 0:
                state = dict(model=net.state_dict(), optimizer=optimizer.state_dict(), step=step, fold=fold)
                torch.save(state, f"fold{{fold}}.pt")
            if 8 * fold + step == args.kill_at and once():
                die()
"""
VALIDATES = """
    def after_epoch():
        in_validation()
        with open(OUT / "history.csv", "a") as rows:
            print(epoch, file=rows)
    def in_validation(): pass
"""


def grades(job):
    return [attempt["resume"] and attempt["resume"]["grade"] for attempt in job.attempts[1:]]


def kept(job, name):
    return [each["to"] for attempt in job.attempts for each in attempt["set_aside"] if each["path"].endswith(name)]


@pytest.mark.parametrize(
    "style, redone_from, resumes", [("knows_fold", 13, ["exact"]), ("first_fold", 9, [None, "exact"])]
)
def test_a_checkpoint_goes_only_to_the_run_that_saved_it(run, style, redone_from, resumes):
    job = run(FOLDS, args=f"--style {style} --kill-at 14").succeeds()
    assert (job.steps, grades(job)) == ([*range(1, 15), *range(redone_from, 17)], resumes)
    assert job.attempts[0]["steps_lost"] == 15 - redone_from


@pytest.mark.parametrize("load", ["torch.load(args.resume)", "first = torch.load(args.resume) if not fold else first"])
def test_a_resume_option_that_every_run_obeys_stops_the_job(run, load):
    source = FOLDS.replace("state = torch.load(args.resume)", f"state = {load}")
    assert run(source, args="--style every_fold --kill-at 6").fails().says("used fold0.pt again, for another run")


def test_a_sweep_keeps_its_diverging_trial(run):
    sweep = f"""
        import sys
        sys.path.insert(0, {str(TRAIN.parent)!r})
        from train import nn, torch
        for lr in 0.01, 1e4, 0.02, 1e4:
            net = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(net.parameters(), lr=lr)
            for step in range(60):
                optimizer.zero_grad()
                net(torch.ones(4)).square().sum().backward()
                optimizer.step()
    """
    job = run(sweep).succeeds()
    assert (len(job.attempts), len(job.report["warnings"])) == (1, 2)


def test_a_dump_of_nan_gradients_is_no_part_of_the_checkpoint(train, clean):
    dumps = """
        def after_epoch():
            torch.save({name: weight * float("nan") for name, weight in net.named_parameters()}, OUT / f"bad{epoch}.pt")
    """
    job = train(dumps, KILL_AT_10).succeeds()
    assert (job.result["weights"], job.attempts[0]["steps_lost"], grades(job)) == (clean, 2, ["exact"])


def test_a_file_from_which_the_script_would_skip_data_gives_way_to_one_from_an_epochs_end(train, clean):
    recovery = """
        def after_step():
            if step % 4 in (1, 2, 3):
                torch.save(state(), OUT / "recovery.pt")
            if step == 11 and once():
                die()
    """
    job = train(recovery).succeeds()
    assert (job.result["weights"], job.remedies) == (clean, [["resume"], ["earlier_checkpoint", "resume"]])
    assert job.says("would skip training: it is at epoch 3")


def test_with_no_checkpoint_to_resume_from_rightly_the_job_stops_and_keeps_it(train):
    job = train(KILL_AT_10, "def apply(saved): pass", args="--epochs 3").fails()
    assert (job.steps, job.says("weights that are not in it")) == (list(range(1, 11)), True)
    assert job.says("last good checkpoint: out/epoch_0.pt") and kept(job, "epoch_1.pt")


def test_other_random_draws_are_not_called_exact(train):
    job = train(KILL_AT_10, "def in_forward(output): return nn.functional.dropout(output)").succeeds()
    assert (grades(job), job.attempts[0]["remedy_details"][-1]["grade"]) == (["equivalent"], "equivalent")


def test_steps_that_a_new_grad_scaler_skips_are_not_taken_for_skipped_training(train):
    overflows_at_first = """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)
        def train_on(x, y):
            scaler.scale(1e6 * nn.functional.mse_loss(model(x), y)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return True
    """
    assert train(overflows_at_first, KILL_AT_10).succeeds().remedies == [["resume"]]


def test_strict_forbids_a_resume_that_repeats_data(train):
    repeats = "plain_state = state\ndef state(): return {**plain_state(), 'epoch': epoch - 1}"
    job = train(KILL_AT_10, repeats, flags="--strict").fails()
    assert job.says("the script repeats data: it is at epoch 1") and len(job.steps) == 10


def test_a_best_model_that_a_forgetful_script_replaces_is_kept_and_named(train):
    forgets = """
        best = 0.0
        def after_epoch():
            global best
            if (score := [0.3, 0.9, 0.5, 0.4][epoch]) > best:
                best = score
                torch.save(state(), OUT / "best.pt")
    """
    job = train(forgets, KILL_AT_10).succeeds()
    assert job.says(
        "THE EXPERIMENT WAS ALTERED by resume: the script forgot its best score: best is 0, where it was 0.9"
    )
    assert [torch.load(path)["epoch"] for path in kept(job, "best.pt")] == [1]
    assert torch.load(job.attempts[0]["pinned"])["step"] == 8


def test_a_validation_that_was_cut_short_is_made_again_and_no_row_is_doubled(train, clean):
    dies = """
        def in_validation():
            if epoch == 2:
                print("half a", file=open(OUT / "history.csv", "a")) if not os.path.exists("fault.done") else None
                once() and die()
    """
    job = train(VALIDATES, dies).succeeds()
    assert (job.result["weights"], (job.out / "history.csv").read_text().split()) == (clean, list("0123"))
    assert "half a" in Path(kept(job, "history.csv")[0]).read_text()


@pytest.mark.parametrize("times, resumes", [(1, [None]), (2, [None, "altering"])])
def test_the_first_validation_is_made_again_once_and_then_given_up(train, times, resumes):
    dies = f"def after_epoch(): net.eval(); epoch == 0 and any(map(once, range({times}))) and die()"
    job = train(dies).succeeds()
    assert (len(job.steps), grades(job)) == (20, resumes)


def test_a_retry_that_would_exit_without_the_last_validation_goes_back(train):
    job = train("def after_epoch(): epoch == 3 and once() and die()").succeeds()
    assert (job.steps.count(13), job.says("what follows the save of out/epoch_3.pt never ran")) == (2, True)


@pytest.mark.parametrize("from_epoch, remedies", [(0, []), (2, [["earlier_checkpoint", "resume"]])])
def test_an_error_after_a_save_is_never_skipped(train, from_epoch, remedies):
    job = train(f"def after_epoch(): epoch >= {from_epoch} and {{}}['accuracy']").fails()
    assert (job.remedies, max(job.steps)) == (remedies, 4 * from_epoch + 4)


def test_an_epoch_that_each_resume_repeats_is_no_progress(train):
    repeats = "plain_state = state\ndef state(): return {**plain_state(), 'epoch': epoch - 1}"
    job = train(repeats, "def after_step(): epoch == 1 and step % 4 == 2 and {}['label']").fails()
    assert job.says("the same error came back") and len(job.attempts) == 2


def test_an_exit_code_is_the_jobs_result(train):
    assert len(train("def after_epoch():\n if epoch == 1: raise SystemExit(3)").fails().attempts) == 1


def test_a_restart_from_zero_keeps_what_it_overwrites_in_any_format(train, clean):
    pickles = """
        import pickle
        def save(): (OUT / "last.pkl").write_bytes(pickle.dumps(step))
    """
    job = train(pickles, VALIDATES, KILL_AT_10).succeeds()
    assert [pickle.loads(Path(path).read_bytes()) for path in kept(job, "last.pkl")] == [8]
    assert (job.result["weights"], (job.out / "history.csv").read_text().split()) == (clean, list("0123"))


def test_a_table_that_is_opened_anew_only_at_the_start_has_no_row_twice(train):
    rows = """
        table = None
        def after_step():
            global table
            table = table or open("steps.csv", "a" if args.resume else "w")
            print(step, file=table, flush=step > 8)
            if step == 10 and once():
                die()
    """
    assert (train(rows).succeeds().folder / "steps.csv").read_text().split() == [str(n) for n in range(1, 17)]


def test_a_table_to_which_another_program_has_added_is_never_cut(train):
    shares = """
        def after_step():
            if step == 10 and once():
                os.system("echo other >> out/history.csv")
                die()
    """
    job = train(VALIDATES, shares, "def in_validation(): time.sleep(0.06)").succeeds()
    assert (job.out / "history.csv").read_text().split() == ["0", "1", "other", "2", "3"]


def test_the_checkpoint_of_an_unfinished_job_is_kept_from_another_command(train):
    one_file = "def save(): torch.save(state(), OUT / 'last.pt')"
    train(one_file, KILL_AT_10, flags="--max-restarts 0").fails()
    assert [torch.load(path)["step"] for path in kept(train(one_file, args="--epochs 1").succeeds(), "last.pt")] == [8]


def test_a_job_that_never_trained_does_not_write_its_results_twice(run, tmp_path):
    job = run("import os\nprint(1, file=open('rows.csv', 'a'))\nos.kill(os.getpid(), 9)").fails()
    assert ((tmp_path / "rows.csv").read_text(), job.says("--max-restarts")) == ("1\n", True)


@pytest.mark.parametrize("ending, code", [("", 0), ("raise SystemExit(3)", 1)])
def test_a_crash_in_pythons_shutdown_does_not_restart_a_finished_job(run, ending, code):
    source = f"""
        import os, sys
        sys.path.insert(0, {str(TRAIN.parent)!r})
        import train
        class Crashes:
            def __del__(self, abort=os.abort):
                abort()
        train.main()
        sys.last = Crashes()
        {ending}
    """
    job = run(source, flags="--max-restarts 0").exits(code)
    assert job.says("had finished, and then crashed with SIGABRT") == (not code)
