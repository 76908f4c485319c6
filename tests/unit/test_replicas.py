"""Corruption is told from design, and is blamed on a GPU only with proof."""

from dataclasses import replace

import pytest
import torch

from healrun.probe.checks.replicas import in_groups
from healrun.probe.training import weights
from healrun_policies import Evidence
from healrun_policies.hardware.gpu_faults import follows_the_gpu
from healrun_policies.hardware.replicas import compare, has_returned_for_good, looks_designed
from ladders import MID_RUN, Story, failure

SOUND = (1, 2, 3, 4)
AT_10 = {"agreed": 9, "differed": 11}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_flipped_bit_changes_the_checksum(dtype):
    weight = torch.randn(4, 3, 5, 5).to(dtype, memory_format=torch.channels_last)
    bits = weight.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()])
    groups = [[weight], [torch.ones(3, dtype=dtype), weight]]
    sums = weights.checksums(groups)
    for bit in range(8 * weight.element_size()):
        mask = torch.ones((), dtype=bits.dtype) << bit
        bits[1, 2, 3, 4] ^= mask
        assert (weights.checksums(groups) != sums).all()
        bits[1, 2, 3, 4] ^= mask


def test_a_digest_joins_only_small_weights_and_leaves_none_out():
    parts = {str(number): torch.empty(1 << 17 if number == 5 else 8) for number in range(128)}
    groups = in_groups(parts)
    assert [id(part) for group in groups.values() for part in group] == list(map(id, parts.values()))
    assert [(name, len(group)) for name, group in groups.items()][:4] == [("0", 4), ("4", 1), ("5", 1), ("6", 4)]
    assert list(in_groups({name: parts[name] for name in "012"})) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "groups, who, is_designed",
    [
        ({SOUND: [0, 1, 3], (1, 9, 3, 4): [2]}, "rank 2 and its peers", False),
        ({SOUND: [1, 2], (9, 2, 3, 4): [0]}, "rank 0 and its peers", False),
        ({SOUND: [0], (1, 9, 3, 4): [1]}, "rank 0 and rank 1", False),
        ({SOUND: [0, 1, 3], (5, 6, 7, 8): [2]}, "rank 2 and its peers", False),  # a bad gradient, and then clipping
        ({SOUND: [1, 2, 3], (5, 6, 7, 8): [0]}, "rank 0 and its peers", True),  # it has put its average in
        ({SOUND: [0], (5, 6, 7, 8): [1]}, "rank 0 and rank 1", True),
        ({SOUND: [0, 1], (1, 2, 3, 9): [2, 3]}, "rank 0, rank 1, rank 2 and others", True),
    ],
)
def test_the_minority_is_the_suspect_unless_the_script_would_do_that(groups, who, is_designed):
    difference = compare(groups)
    assert (difference.who, looks_designed(difference, first_ranks=[0])) == (who, is_designed)


def corrupted(rank, gpu, split=AT_10, **facts):
    evidence = replace(MID_RUN, gpus=("a", "b", "c"), spare_gpus=("d",))
    return failure("silent_corruption", rank, evidence=evidence, split=split, gpu=gpu, **facts)


def test_a_gpu_is_blamed_if_it_happens_there_again_at_another_step():
    story = Story()
    assert story.after(corrupted(1, "b")) == "resume"
    later = {"agreed": 500, "differed": 511}
    assert not has_returned_for_good(later, 1, True, story.history)
    assert follows_the_gpu(corrupted(1, "b", later), story.history.after_progress())[0] == "b"
    assert follows_the_gpu(corrupted(2, "c", later), story.history.after_progress()) is None


def test_at_the_same_step_the_swap_tells_the_gpu_from_the_script():
    story = Story()
    story.after(corrupted(1, "b"))
    assert has_returned_for_good(AT_10, 1, False, story.history)  # on the CPU there is nothing to swap
    assert not has_returned_for_good(AT_10, 1, True, story.history)
    assert follows_the_gpu(corrupted(1, "b"), story.history) is None
    assert story.after(corrupted(1, "b")) == "swap_gpus+resume"
    assert has_returned_for_good(AT_10, 1, True, story.history)
    assert not has_returned_for_good(AT_10, 0, True, story.history)
    assert follows_the_gpu(corrupted(0, "b"), story.history)[0] == "b"


def test_two_replicas_leave_their_gpus_in_turn():
    story = Story()
    used, spare_gpus = ("a", "b"), ("c",)
    left_out = []
    while not has_returned_for_good(AT_10, None, True, story.history):
        evidence = replace(MID_RUN, gpus=used, spare_gpus=spare_gpus)
        story.after(failure("silent_corruption", None, evidence=evidence, split=AT_10, rank_gpus=used))
        devices = tuple(story.plan.switches.devices or "abc")
        used, spare_gpus = devices[:2], devices[2:]
        left_out += spare_gpus
    assert left_out == ["c", "a", "b"]


@pytest.mark.parametrize("young, remedy", [(True, "restart"), (False, "stop")])
def test_a_long_job_is_not_begun_again_for_want_of_a_checkpoint(young, remedy):
    assert Story().after(failure("silent_corruption", evidence=Evidence(step=9), split=AT_10, young=young)) == remedy
