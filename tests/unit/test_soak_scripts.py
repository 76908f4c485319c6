"""The soak's generated scripts, and its judgement of outcomes that are doctored to be wrong."""

import dataclasses
import json
import pickle

import pytest
import torch

from soak.scripts import files
from soak.scripts.judge import Outcome, judge
from soak.scripts.traits import WEIGHTS, Traits, draw
from soak.scripts.trials import Trial, summarise


def saved(step, weight=0.5):
    return {"model": {"weight": [weight]}, "step": step, "loss": weight}


AT_FAULT = {"last.pt": saved(8), "best.pt": saved(4), "history.csv": [[0, 0.5], [1, 0.6]], "epoch_1.pt": saved(8)}
AT_END = {
    "last.pt": saved(16),
    "best.pt": saved(4),
    "history.csv": [[0, 0.5], [1, 0.6], [2, 0.7]],
    "result.json": {"loss": 0.7, "updates": 16},
}
OTHER_NUMBERS = AT_END | {"result.json": {"loss": 0.8, "updates": 16}}
FEWER_STEPS = AT_END | {"result.json": {"loss": 0.8, "updates": 14}}
SOUND, FORGETS_DRAWS = Traits(), Traits(dropout=True, forgets="random state")


def verdict(code, left, traits=SOUND, resume="exact", remedy="exact", oracle_code=0, **more):
    attempts = [{"remedy_details": [{"grade": remedy}]}, {"remedy_details": [], "resume": {"grade": resume}}]
    job = Outcome(code, left, **{"attempts": attempts, "at_fault": AT_FAULT, **more})
    return judge(traits, Outcome(oracle_code, AT_END), job)[0]


def test_the_oracles_outputs_are_healed():
    assert verdict(0, AT_END) == "identical"


@pytest.mark.parametrize("resume", ["exact", "equivalent", "altering", "unverified"])
@pytest.mark.parametrize(
    "change",
    [
        {"result.json": {"loss": 0.8, "updates": 16}},
        {"result.json": None},
        {"history.csv": [[0, 0.5], [2, 0.7]]},
        {"history.csv": [[0, 0.5], [1, 0.6], [1, 0.6], [2, 0.7]]},
        {"best.pt": saved(12, 0.7)},
    ],
)
def test_other_outputs_are_wrong(change, resume):
    assert verdict(0, AT_END | change, resume=resume) == "wrong"


def test_an_altering_remedy_excuses_other_outputs_but_not_missing_ones():
    assert verdict(0, FEWER_STEPS, remedy="altering") == "altering"
    assert verdict(0, AT_FAULT, remedy="altering") == "wrong"


def test_lost_random_draws_excuse_only_numbers_and_only_if_named():
    assert verdict(0, OTHER_NUMBERS, FORGETS_DRAWS, "equivalent") == "equivalent"
    assert verdict(0, FEWER_STEPS, FORGETS_DRAWS, "equivalent") == "wrong"
    assert verdict(0, OTHER_NUMBERS, FORGETS_DRAWS, "unverified") == "wrong"
    assert verdict(0, OTHER_NUMBERS, Traits(forgets="random state"), "equivalent") == "wrong"


def test_a_scripts_own_error_must_be_reached():
    fails = {"traits": Traits(error="exit code"), "oracle_code": 1}
    assert verdict(1, AT_END, console="giving up", **fails) == "identical"
    assert verdict(1, AT_END, **fails) == "stopped"
    assert verdict(0, AT_END, console="giving up", remedy="altering", **fails) == "wrong"


def test_a_job_that_stops_may_have_trained_on():
    assert verdict(1, AT_FAULT) == "stopped"
    assert verdict(1, AT_END | {"last.pt": saved(12), "best.pt": saved(12, 0.1)}) == "stopped"


@pytest.mark.parametrize(
    "name, now",
    [
        ("last.pt", None),
        ("last.pt", saved(4)),
        ("last.pt", saved(8, 0.9)),
        ("epoch_1.pt", None),
        ("best.pt", saved(12, 0.9)),
        ("history.csv", [[0, 0.5]]),
    ],
)
def test_a_job_that_stops_must_keep_what_it_overwrote(name, now):
    assert verdict(1, AT_FAULT | {name: now}) == "wrong"
    assert verdict(1, AT_FAULT | {name: now}, kept=[AT_FAULT[name]]) == "stopped"


def test_a_job_that_hangs_or_stops_before_its_fault_is_wrong():
    assert verdict(None, AT_END) == "wrong"
    assert verdict(1, {}, at_fault=None) == "wrong"


def test_files_are_read_by_their_content(tmp_path):
    torch.save({"weight": torch.tensor([1, torch.nan])}, tmp_path / "last.pt")
    (tmp_path / "backup").write_bytes(pickle.dumps({"weight": torch.tensor([1, torch.nan])}))
    (tmp_path / "torn.pt").write_bytes((tmp_path / "last.pt").read_bytes()[:200])
    (tmp_path / "rows.csv").write_text("0,0.5\n1,0.25\n")
    (tmp_path / "steps.log").write_text(json.dumps(1))
    whole = {"weight": [1, "nan"]}
    assert files.read_folder(tmp_path) == {
        "last.pt": whole,
        "backup": whole,
        "torn.pt": None,
        "rows.csv": [[0, 0.5], [1, 0.25]],
    }


def test_the_soak_needs_none_wrong_and_nine_in_ten_healed():
    def passes(*verdicts, traits=SOUND):
        return summarise([Trial(0, traits, "", verdict) for verdict in verdicts])[1]

    assert passes(*["identical"] * 9, "stopped")
    assert not passes(*["identical"] * 8, "stopped")
    assert not passes(*["identical"] * 99, "wrong")
    assert passes("stopped", traits=Traits(resumes="never"))


def test_the_scripts_of_many_seeds_compile_and_have_every_trait():
    drawn = [draw(seed) for seed in range(200)]
    for traits in drawn:
        compile(traits.source(), str(traits), "exec")
    for name, values in WEIGHTS.items():
        assert len({dataclasses.asdict(traits)[name] for traits in drawn}) >= len(values), name
    assert drawn == [draw(seed) for seed in range(200)]
