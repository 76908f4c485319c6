"""Which checkpoint is chosen, and what the check of a file finds."""

import contextlib

import pytest
import safetensors.torch
import torch

from healrun.checkpoints import damage, ranking, storage
from healrun.checkpoints.backups import Backups
from healrun.checkpoints.catalog import Catalog
from healrun.checkpoints.formats import flaw_in
from healrun.checkpoints.model import TORN, File, Flaw, FlawKind, State
from healrun.checkpoints.restore import Restorer
from healrun.probe.checkpoints.contents import Contents
from healrun.probe.protocol.files import BACKUP_SUFFIX
from healrun.probe.protocol.note import Note
from healrun.probe.training import weights
from trackers import new_tracker

FULL = ("weights", "optimizer")


def save(catalog, step, path, kinds=FULL, rank=0, size=9, state=State.GOOD, **fields):
    content_id = None if state is State.WRITING else f"{size}-{path}@{step}"
    file = File(path, rank, frozenset(kinds), state, content_id=content_id, **fields)
    catalog.add(catalog.checkpoint_at(step, attempt=1), file)
    return file


def best(catalog):
    return catalog.good()[0].path_for() if catalog.good() else None


def test_a_checkpoint_that_lacks_a_file_of_its_forerunners_is_passed_over():
    catalog = Catalog()
    for step, names in (4, ["gen_4.pt", "disc_4.pt", "best.pt"]), (8, ["gen_8.pt"]):
        for name in names:
            save(catalog, step, name, size=len(name) << 20)
    assert best(catalog) == "gen_4.pt"
    save(catalog, 8, "disc_8.pt")
    assert best(catalog) == "gen_8.pt"


def test_what_follows_the_last_save_of_all_is_not_missed_after_an_earlier_one():
    catalog = Catalog()
    save(catalog, 4, "last.pt")
    resumed = catalog.checkpoints[0]
    later = catalog.checkpoint_at(8, attempt=2)
    for saved in resumed, later:
        catalog.set_note(saved, Note(site="train.py:9"))
    catalog.note_work_after(later, "an evaluation")
    assert ranking.work_cut_short(resumed, catalog.checkpoints) is None
    catalog.set_notes_after(later, (Note(),))
    assert ranking.work_cut_short(resumed, catalog.checkpoints) == "an evaluation"


def test_a_checkpoint_is_whole_without_a_second_copy_or_a_file_of_results():
    catalog = Catalog()
    for step, name in (4, "ckpt_4.pt"), (4, "latest.pt"), (7, "latest.pt"):
        save(catalog, step, name)
    assert catalog.good()[0].step == 7
    assert Contents({"epoch": 3, "scores": torch.ones(3)}, "/out/eval_epoch3.pt").kinds == set()
    assert Contents({"x": torch.ones(3), "weight": torch.ones(1)}, "/cache/17.pt").kinds == set()


@pytest.mark.parametrize("folder", ["/runs/42", "/runs/epoch_100"])
def test_a_runs_folder_is_not_taken_for_a_steps(folder):
    catalog = Catalog()
    for step in 4, 8:
        save(catalog, step, f"{folder}/model_{step}.pt")
        save(catalog, step, f"{folder}/checkpoint.pt")
    assert best(catalog) == f"{folder}/model_8.pt"


def test_a_torn_best_file_does_not_spoil_its_checkpoint_but_a_torn_shard_does():
    catalog = Catalog()
    save(catalog, 4, "rank0.pt")
    save(catalog, 4, "best.pt", state=State.WRITING)
    assert best(catalog) == "rank0.pt"
    save(catalog, 4, "rank1.pt", rank=1, state=State.WRITING)
    assert best(catalog) is None


def test_each_rank_is_given_its_own_shard_and_a_steps_folder_is_given_whole():
    catalog = Catalog()
    for rank in 0, 1:
        save(catalog, 4, f"/out/4_rank{rank}.pt", rank=rank)
    assert catalog.good()[0].path_for(1) == "/out/4_rank1.pt"
    save(catalog, 8, "/out/step_8/model.pt", ["weights"])
    save(catalog, 8, "/out/step_8/optimizer.pt", ["optimizer"])
    assert best(catalog) == "/out/step_8"


def test_a_checkpoint_goes_through_its_states_with_its_files():
    catalog = Catalog()
    file = save(catalog, 4, "last.pt", state=State.WRITING)
    (saved,) = catalog.checkpoints
    states = [catalog.state(saved)]
    for change in (
        lambda: catalog.end_save(file, "9-a", backup=None),
        lambda: catalog.accept_file(file, stamp=(9, 1)),
        lambda: catalog.reject(saved, Flaw(FlawKind.ROLLED_BACK, "is unwanted")),
    ):
        change()
        states.append(catalog.state(saved))
    assert states == [State.WRITING, State.UNCHECKED, State.GOOD, State.BAD]


def test_a_file_that_never_got_its_final_name_comes_second():
    catalog = Catalog()
    save(catalog, 4, "/out/last.pt.tmp")
    catalog.move("/out/last.pt.tmp", "/out/last.pt")
    save(catalog, 8, "/out/last.pt.tmp")
    catalog.seal(1, before=9)
    assert best(catalog) == "/out/last.pt"


def test_a_save_before_the_first_step_is_nothing_to_resume_from():
    catalog = Catalog()
    save(catalog, 0, "init.pt")
    assert best(catalog) is None


def test_backups_are_bounded_and_always_include_the_last_good_one():
    catalog = Catalog()
    good = save(catalog, 1, "last.pt")
    for step in range(2, 200):
        file = save(catalog, step, "last.pt", state=State.UNCHECKED)
        if step % 2:
            catalog.reject_file(file, Flaw(FlawKind.NAN, "holds NaN in x"))
        needed = Backups(catalog, shared=False).needed()
        assert good in needed and len(needed) <= 4


def test_memory_of_old_checkpoints_is_bounded():
    catalog = Catalog()
    for step in range(1, 200):
        save(catalog, step, f"{step}.pt")
        catalog.forget_old()
    assert (len(catalog.checkpoints), best(catalog)) == (50, "199.pt")


def test_an_old_backup_goes_once_training_goes_on_and_leaves_the_change_times_in_order(tmp_path):
    catalog = Catalog()
    backups = Backups(catalog, shared=False)
    paths = [tmp_path / f"{step}.pt" for step in (4, 8, 12)]
    for path in paths:
        path.write_text("weights")
        backup = path.with_suffix(BACKUP_SUFFIX)
        backup.hardlink_to(path)
        save(catalog, int(path.stem), str(path), backup=str(backup))
    backups.prune()
    assert [path.stat().st_nlink for path in paths] == [2, 2, 2]
    catalog.seal(attempt=1, before=13)
    backups.prune()
    assert [path.stat().st_nlink for path in paths] == [1, 2, 2]
    assert paths[0].stat().st_ctime_ns < paths[1].stat().st_ctime_ns < paths[2].stat().st_ctime_ns


def test_the_check_finds_each_kind_of_damage(tmp_path):
    path = tmp_path / "a.pt"
    torch.save({"w": torch.ones(100_000)}, path)
    whole = path.read_bytes()
    assert flaw_in(path, saved_whole=False) is None
    for damaged, flaw in [
        (b"", "is empty"),
        (whole[:5000], "is cut short"),
        (whole[:9000] + bytes(4096) + whole[13096:], "fails its CRC check"),
    ]:
        path.write_bytes(damaged)
        assert flaw_in(path, saved_whole=False).text == flaw
    with contextlib.suppress(Exception):
        torch.save({"unpicklable": lambda: 0}, path)
    assert flaw_in(path, saved_whole=False) == TORN


def test_a_safetensors_file_must_be_as_long_as_its_header_says(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"w": torch.ones(1000)}, path)
    whole = path.read_bytes()
    assert flaw_in(path, saved_whole=False) is None
    for content, flaw in (whole[:-1], "is cut short"), (whole[:20], "has a damaged header"):
        path.write_bytes(content)
        assert flaw_in(path, saved_whole=False).text == flaw


def test_files_saved_without_checksums_are_good(tmp_path):
    torch.save(torch.ones(9), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(9), tmp_path / "fast.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert [flaw_in(tmp_path / name, saved_whole=True) for name in ("old.pt", "fast.pt")] == [None, None]


def test_contents_tell_checkpoints_from_results_and_nan_from_infinity():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    net.register_buffer("mask", torch.tensor([float("-inf"), float("nan")]))
    net[0].bias.data = torch.tensor([float("inf"), float("-inf")])
    saved = {"net": net.state_dict(), "opt": torch.optim.Adam(net.parameters()).state_dict()}
    assert (Contents(saved).kinds, Contents(saved).first_nan()) == (set(FULL), None)
    net[0].weight.data[1, 1] = float("nan")
    assert Contents(saved).first_nan() == Contents(net).first_nan() == "0.weight"
    assert Contents({"boxes": torch.ones(3), "labels": [torch.ones(1)]}, "latest.pth").kinds == set()


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_pointer_file_is_turned_to_the_good_checkpoint(tmp_path, ending):
    (tmp_path / "last_checkpoint").write_bytes(f"epoch_3.pt{ending}".encode())
    (tmp_path / "log.txt").write_text("saved epoch_3.pt")
    storage.repoint(str(tmp_path / "epoch_3.pt"), str(tmp_path / "epoch_2.pt"), "job")
    assert (tmp_path / "last_checkpoint").read_bytes() == f"epoch_2.pt{ending}".encode()
    assert (tmp_path / "log.txt").read_text() == "saved epoch_3.pt"


def test_a_view_of_freed_storage_is_not_read():
    flat = torch.ones(100)
    view = flat[10:]
    assert weights.local(view) is not None
    flat.untyped_storage().resize_(0)
    readable = weights.local(view) is not None  # apart from the assert, which would print the view and crash
    assert not readable


@pytest.mark.parametrize("heard_of_it_first", [True, False])
def test_the_backup_of_another_nodes_file_stays_until_it_is_not_needed(tmp_path, heard_of_it_first):
    catalog, backup = Catalog(), tmp_path / "last.pt.1-1.spare"
    backup.touch()
    backups = Backups(catalog, shared=True)
    news = [
        lambda: save(catalog, 4, "last.pt", owner="other", backup=str(backup)),
        lambda: backups.adopt("last.pt", "9-last.pt@4", str(backup), replaced=True),
    ]
    for take_in in news if heard_of_it_first else reversed(news):
        take_in()
        backups.prune()
    assert backup.exists()
    for step in 8, 12:
        save(catalog, step, "last.pt")
    backups.prune()
    assert not backup.exists()


def with_one_backup_allowed(folder, shared=True):
    """Step 8 has just proved good, so the backup of step 4 is one too many."""
    catalog, backup = Catalog(), folder / "step_4.pt.1-1.spare"
    backup.touch()
    backups = Backups(catalog, shared)
    save(catalog, 4, "step_4.pt", backup=str(backup))
    backups.begin_attempt(kept=1)
    save(catalog, 8, "step_8.pt")
    backups.prune()
    return catalog, backups, backup


@pytest.mark.parametrize(
    "steps_and_times, stays",
    [([], True), ([(9, 0), (10, 1)], True), ([(9, 0), (9, 60)], True), ([(9, 0), (10, 3)], False)],
)
def test_the_fallback_stays_until_all_nodes_have_trained_on_for_a_while(tmp_path, steps_and_times, stays):
    _, backups, backup = with_one_backup_allowed(tmp_path)
    for steps, now in steps_and_times:
        if backups.all_nodes_know_best(steps, now):
            backups.prune()
    assert backup.exists() == stays


def test_the_fallback_makes_room_for_the_next_save(tmp_path):
    catalog, backups, backup = with_one_backup_allowed(tmp_path)
    save(catalog, 12, "step_12.pt", state=State.WRITING)
    backups.prune()
    assert not backup.exists()


@pytest.mark.parametrize("shared", [True, False])
def test_the_fallback_goes_at_once_when_an_attempt_begins_from_its_successor(tmp_path, shared):
    _, backups, backup = with_one_backup_allowed(tmp_path, shared)
    backups.begin_attempt(kept=1)
    assert not backup.exists()


def test_on_one_node_the_fallback_stays_until_the_next_step(tmp_path):
    catalog, backups, backup = with_one_backup_allowed(tmp_path, shared=False)
    assert backup.exists()
    catalog.seal(1, before=9)
    backups.prune()
    assert not backup.exists()


def test_a_save_of_many_like_files_needs_as_many_as_before():
    catalog = Catalog()
    for step, count in (4, 3), (8, 2):
        for number in range(count):
            save(catalog, step, f"expert{number}.pt")
    assert catalog.good()[0].step == 4
    save(catalog, 8, "expert2.pt")
    assert catalog.good()[0].step == 8


@pytest.mark.parametrize(
    "stateful, kinds, wanted",
    [(False, ["weights", "place"], "new.pt"), (True, ["weights", "place"], "full.pt"), (False, ["weights"], "full.pt")],
)
def test_the_best_checkpoint_is_the_newest_with_all_the_state_that_the_run_has(stateful, kinds, wanted):
    catalog = Catalog()
    save(catalog, 4, "full.pt")
    save(catalog, 8, "new.pt", kinds)
    catalog.set_note(catalog.checkpoints[-1], Note(stateful=stateful))
    assert best(catalog) == wanted


def test_a_checkpoint_with_a_file_that_cannot_be_found_is_not_put_in_place(tmp_path):
    tracker = new_tracker()
    for step in 4, 8:
        path = tmp_path / f"{step}.pt"
        path.write_text(str(step))
        save(tracker.catalog, step, str(path)).content_id = storage.content_id(str(path))
    path.unlink()
    assert Restorer(tracker, write=lambda *_, **__: None, warn=lambda _: None).restore("job").step == 4


@pytest.mark.parametrize(
    "name, given, replaceable",
    [("model_{}.pt", False, True), ("model_{}.pt", True, False), ("seed{}.pt", False, False)],
)
def test_a_torn_file_gives_way_only_to_the_one_before_it_in_a_series_that_the_script_searches(
    tmp_path, name, given, replaceable
):
    torch.save({"param_groups": []}, tmp_path / name.format(1))
    (tmp_path / name.format(2)).write_bytes(b"PK\x03\x04 and no more")
    assert damage.examine(Catalog(), str(tmp_path / name.format(2)), 1, given).replaceable == replaceable
