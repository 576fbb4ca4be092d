"""The order of the samples."""

from hypothesis import given
from hypothesis import strategies as st

from everstep.trainer.sampling import SampleOrder, permute


@given(st.integers(1, 300), st.integers(0, 2**63), st.integers(0, 5))
def test_an_epoch_visits_each_sample_once(size, seed, epoch):
    assert sorted(order := permute(range(size), size, seed, epoch)) == list(range(size))
    assert order == [permute(range(index, index + 1), size, seed, epoch)[0] for index in range(size)]


def test_a_huge_dataset_is_shuffled_evenly():
    size = 10**12
    tenths = [10 * sample // size for sample in permute(range(5000), size, 0, 0)]
    assert all(400 < tenths.count(tenth) < 600 for tenth in range(10))


@given(st.integers(1, 50), st.integers(1, 100), st.sampled_from([(1, 12), (2, 3), (4, 1), (3, 2)]))
def test_step_samples_do_not_depend_on_the_micro_batch_layout(size, step, layout):
    micro_batch_size, ranks = layout
    order = SampleOrder(size, 12, micro_batch_size, ranks, seed=3, shuffle=True)
    parts = [
        order.get_samples(step, index, rank)
        for index in range(12 // (micro_batch_size * ranks))
        for rank in range(ranks)
    ]
    assert [sample for part in parts for sample in part] == SampleOrder(size, 12, 12, 1, 3, True).get_samples(
        step, 0, 0
    )
