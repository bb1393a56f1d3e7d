import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldguide.data.datamodule import ShardedBatchSampler


@settings(derandomize=True, deadline=None)
@given(st.integers(6, 90), st.integers(6, 40), st.integers(1, 3))
def test_processes_get_each_index_once_and_never_a_batch_of_one(count, size, processes):
    indices = np.arange(count) * 3
    shards = [
        list(ShardedBatchSampler(indices, size, 0, rank, processes)) for rank in range(processes)
    ]
    batches = [batch for shard in shards for batch in shard]
    assert sorted(np.concatenate(batches)) == list(indices)
    assert len({len(shard) for shard in shards}) == 1
    assert min(map(len, batches)) >= 2


def test_the_order_depends_on_seed_and_epoch_alone():
    def get_order(seed, epoch):
        sampler = ShardedBatchSampler(np.arange(50), 50, seed, 0, 1)
        sampler.set_epoch(epoch)
        return next(iter(sampler)).tolist()

    assert get_order(0, 1) == get_order(0, 1)
    assert get_order(1, 0) != get_order(0, 1) != get_order(0, 0)
