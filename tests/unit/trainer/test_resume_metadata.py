"""The comparison of a run's metadata with a checkpoint's."""

from everstep.trainer.resume import compare_metadata


def test_the_micro_batch_size_may_change_only_with_the_ranks():
    saved = {"micro_batch_size": "4", "data-parallel ranks": "2", "threads": "1"}
    assert compare_metadata(saved, saved | {"micro_batch_size": "2", "threads": "8"}) == (
        ["micro_batch_size (2, and was 4)"],
        ["threads (8, and was 1)"],
    )
    assert compare_metadata(saved, saved | {"micro_batch_size": "2", "data-parallel ranks": "4"})[0] == []
