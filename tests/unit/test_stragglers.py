"""Who is named as slow, and what is done about it."""

import random
from dataclasses import replace

import pytest

from healrun_policies import History, Option, Plan
from healrun_policies.hardware.stragglers import Finder, NodeTimes, RankTimes
from healrun_policies.planning.slow_ranks import Means, has_helped, next_move
from ladders import MID_RUN, Story, failure


def timed(rank, seconds=0.1, **more):
    return RankTimes(rank, 0, f"gpu{rank}", 0.98 * seconds, seconds, 1.02 * seconds, 100)._replace(**more)


def nodes(ranks, step=0.13, each=2, spare_gpus=()):
    starts = range(0, len(ranks), each)
    return [NodeTimes(f"n{first // each}", step, 1, tuple(ranks[first : first + each]), spare_gpus) for first in starts]


def eight(**changed):
    return [changed.get(f"r{rank}", timed(rank)) for rank in range(8)]


def test_a_slower_rank_is_named_with_its_cost_and_a_whole_node_as_one():
    found = Finder().look(nodes(eight(r5=timed(5, 0.12))))
    assert found.describe(with_node=True) == (
        "rank 5 on n2 is steadily slower than its peers, and makes a step 18% longer: "
        "its passes take 20% longer on its GPU"
    )
    half = [timed(0), timed(1), timed(2, 0.12), timed(3, 0.12)]
    assert Finder().look(nodes(half)).describe(with_node=True).startswith("every rank on n1 ")


@pytest.mark.parametrize(
    "odd, step",
    [
        (timed(5, 0.12), 0.5),  # it costs the job little
        (timed(5, 0.12, low=0.1), 0.13),  # only now and then
        (timed(5, 0.12, input_size=120), 0.13),  # a larger batch
        (timed(5, 0.12, kind=1), 0.13),  # another stage, or another model of GPU
    ],
)
def test_only_a_steady_and_costly_lag_behind_like_ranks_counts(odd, step):
    assert Finder().look(nodes(eight(r5=odd), step)) is None


@pytest.mark.parametrize("own_runs_ahead, where", [(True, "compute"), (False, "")])
def test_a_gpu_that_alone_waits_for_its_host_is_not_taken_for_a_slow_one(own_runs_ahead, where):
    ranks = [timed(0, 0.12, runs_ahead=own_runs_ahead), timed(1, runs_ahead=True)]
    assert Finder().look(nodes(ranks)).where == where


@pytest.mark.parametrize("seed", range(50))
def test_jitter_a_logging_rank_0_and_unequal_batches_are_no_fault(seed):
    draw = random.Random(seed)
    spread = draw.uniform(0, 0.5)
    batches = [draw.choice([100, 100, 130]) for _ in range(8)]

    def times(rank):
        passes = sorted(batches[rank] / 1000 * draw.lognormvariate(0, spread) for _ in range(40))
        waiting = draw.uniform(0.4, 0.7) if rank else 0.0
        return RankTimes(
            rank, 0, None, passes[10], passes[20], passes[29], batches[rank], 10, waiting, draw.random() / 9
        )

    finder = Finder()
    assert [found for _ in range(30) if (found := finder.look(nodes(list(map(times, range(8))), 0.2)))] == []


@pytest.mark.parametrize(
    "rank, fetching, looks, where",
    [(2, 0.8, [1] * 5, "data loading"), (2, 0, [1] * 5, ""), (0, 0, [1] * 5, None), (2, 0.8, [0, 1] * 15, None)],
)
def test_ranks_that_are_not_timed_are_compared_by_their_waiting(rank, fetching, looks, where):
    finder = Finder()
    for is_slow in looks:
        ranks = [RankTimes(n, 0, samples=10, waiting=0.9 if is_slow else 0.2) for n in range(3)]
        ranks[rank] = RankTimes(rank, 0, samples=10, waiting=0.2, fetching=fetching * is_slow)
        found = finder.look(nodes(ranks, each=3))
    assert (found and found.where) == where


def slowness(move, rank=1, gpu="gpu1"):
    return {"rank": rank, "gpu": gpu, "step": 0.2, "lag": 0.1, "move": move, "devices": ["gpu0", "gpu1", "gpu2"]}


def history_of(*moves):
    story = Story()
    for move in moves:
        story.after(failure("straggler", slow=slowness(move)), progress=True)
    return story.history


FOLLOWS_THE_GPU = [timed(0, 0.2, gpu="gpu1"), timed(1, gpu="gpu0")]
FOLLOWS_THE_RANK = [timed(0, gpu="gpu1"), timed(1, 0.2, gpu="gpu0")]


@pytest.mark.parametrize(
    "ranks, moves, spare_gpus, means, move",
    [
        ([timed(0), timed(1, 0.2)], [], ("gpu2",), Means(8, 7, 8), "swap"),
        (FOLLOWS_THE_GPU, ["swap"], ("gpu2",), Means(8, 7, 8), "spare_gpu"),
        (FOLLOWS_THE_GPU, ["swap"], (), Means(8, 7, 8), "without_node"),
        (FOLLOWS_THE_GPU, ["swap"], (), Means(8, 7, 6), "without_gpu"),
        (FOLLOWS_THE_GPU, ["swap"], (), Means(8, None, 6), "without_node"),
        (FOLLOWS_THE_GPU, ["swap"], (), Means(8, 4, 4), None),  # half the ranks would be no faster
        (FOLLOWS_THE_RANK, ["swap"], ("gpu2",), Means(8, 7, 6), None),
        (FOLLOWS_THE_RANK, ["swap"], ("gpu2",), Means(8, 7, 8), "without_node"),
        (FOLLOWS_THE_RANK, ["swap", "without_node", "undo"], (), Means(8, 7, 8), None),
    ],
)
def test_a_gpu_is_given_up_only_after_the_swap_and_a_job_shrinks_only_to_be_faster(
    ranks, moves, spare_gpus, means, move
):
    found = Finder().look(nodes([*ranks, *map(timed, range(2, 8))], 0.2, spare_gpus=spare_gpus))
    assert next_move(found, means, history_of(*moves)) == move


def test_a_slow_loader_on_one_rank_is_not_moved():
    found = replace(Finder().look(nodes(eight(r5=timed(5, 0.2)), 0.2)), where="data loading")
    assert next_move(found, Means(8, 7, 8), History()) is None


@pytest.mark.parametrize(
    "move, remedies, devices, world_size",
    [
        ("spare_gpu", "leave_slow_gpu+resume", ["gpu0", "gpu2"], 2),
        ("without_gpu", "leave_slow_gpu+fewer_ranks+keep_global_batch+resume", ["gpu0"], 1),
    ],
)
def test_a_move_that_did_not_help_is_taken_back_whole(move, remedies, devices, world_size):
    story = Story(Plan(2))
    evidence = replace(MID_RUN, gpus=("gpu0", "gpu1"), spare_gpus=("gpu2",))
    script = {"options": [Option("--batch-size", "batch_size", "int", 8)], "seen": {"batch_size": 8}}
    assert story.after(failure("straggler", evidence=evidence, slow=slowness(move), **script)) == remedies
    assert (story.plan.switches.devices, story.plan.world_size) == (devices, world_size)
    assert has_helped(slowness(move), 0.12) and not has_helped(slowness(move), 0.19)

    story.after(failure("straggler", None, slow=slowness("undo"), **script), progress=True)
    switches = story.plan.switches
    assert (switches.devices, story.plan.world_size, switches.batch) == (["gpu0", "gpu1", "gpu2"], 2, None)
