"""Which samplers the probe may ask for their length."""

import math
import random

import pytest
from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler

from healrun.probe.training import lengths

DATA = list(range(16))


def sampler(length):
    own = type("Own", (), {"__len__": length, "__iter__": lambda self: iter(DATA), "order": lambda self: DATA})()
    vars(own).update(data=DATA, size=2, draw=random.random, parts=[DATA])
    return own


def caches(self):
    self.size = 16
    return self.size


@pytest.mark.parametrize(
    "inner, batches",
    [
        (RandomSampler(DATA), 8),
        (DistributedSampler(DATA, 2, 0), 4),
        (range(16), 8),
        (sampler(lambda self: math.ceil(len(self.data) / self.size)), 4),
        (sampler(lambda self: sum(1 for _ in self)), None),
        (sampler(lambda self: len(list(self))), None),
        (sampler(lambda self: len(self.order())), None),
        (sampler(lambda self: int(self.draw())), None),
        (sampler(caches), None),
        (sampler(lambda self: len(self.parts[0])), None),
    ],
)
def test_only_a_length_that_is_calculated_is_asked_for_also_through_wrappers(inner, batches):
    batched = BatchSampler(inner, 2, drop_last=False)
    assert lengths.of_sampler(batched) == batches
    wrapped = SkipBatchSampler(BatchSamplerShard(batched, num_processes=2), skip_batches=1)
    assert lengths.of_sampler(wrapped) == (batches and batches // 2 - 1)


def test_a_stream_is_not_read_to_count_it():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(DATA)

        def __len__(self):
            return sum(1 for _ in self)

    assert (lengths.of_dataset(Stream()), lengths.of_dataset(DATA)) == (None, 16)
