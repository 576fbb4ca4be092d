"""Seeds and sample order. A change to either alters every run that resumes from an older checkpoint.

Every expected value was computed by commit 206a182. Do not regenerate one from later code.
"""

import pytest

from everstep.trainer.llama import Llama
from everstep.trainer.sampling import SampleOrder, derive_seed, permute


@pytest.mark.parametrize(
    ("seed_key", "expected"),
    [
        ((0, "start"), 10039592351256842815),
        ((7, "step", 3), 6435936522104013202),
        ((7, "load", 3, 1, 0), 4964989878637622417),
        ((7, "once", (None, 1)), 15333738239127657052),
        ((7, "order", 2, 5), 15880971435518796341),
        ((2**62 - 1, "embedding.weight"), 14443464965324563501),
    ],
)
def test_derive_seed_returns_the_released_seed(seed_key, expected):
    assert derive_seed(*seed_key) == expected


def test_llama_has_the_released_parameter_names_and_weights():
    model = Llama(vocab_size=16, dim=8, layers=1, heads=2, kv_heads=1, ffn_dim=16)
    model.initialize(7)
    first_values = {name: parameter.flatten()[0].item() for name, parameter in model.named_parameters()}
    expected = {
        "embedding.weight": 0.0094585,
        "layers.0.attention_norm.weight": 1.0,
        "layers.0.attention.query.weight": 0.0132809,
        "layers.0.attention.key.weight": 0.0139991,
        "layers.0.attention.value.weight": 0.0012455,
        "layers.0.attention.out.weight": -0.0012408,
        "layers.0.ffn_norm.weight": 1.0,
        "layers.0.gate.weight": 0.0282727,
        "layers.0.up.weight": -0.0106491,
        "layers.0.down.weight": 0.0012769,
        "norm.weight": 1.0,
        "head.weight": -0.0073488,
    }
    assert first_values == pytest.approx(expected, abs=1e-6)  # `normal_` has a kernel for each CPU type


@pytest.mark.parametrize(
    ("positions", "size", "seed", "epoch", "expected"),
    [
        (range(5), 5, 0, 0, [4, 2, 0, 1, 3]),
        (range(5), 5, 0, 1, [2, 4, 0, 3, 1]),
        (range(5), 5, 7, 0, [4, 1, 3, 2, 0]),
        (range(16), 70, 7, 2, [3, 64, 30, 65, 68, 50, 5, 16, 7, 32, 53, 58, 26, 61, 29, 55]),
        (range(10**12 - 2, 10**12), 10**12, 7, 0, [376804952968, 124523957856]),
    ],
)
def test_permute_has_the_released_order_up_to_16_positions(positions, size, seed, epoch, expected):
    assert permute(positions, size, seed, epoch) == expected


def test_permute_has_the_released_order_above_16_positions():
    """NumPy computes these."""
    assert permute(range(40), 70, 7, 2) == [
        *[3, 64, 30, 65, 68, 50, 5, 16, 7, 32, 53, 58, 26, 61, 29, 55, 39, 36, 24, 54],
        *[23, 14, 0, 10, 57, 33, 21, 40, 60, 52, 15, 22, 48, 46, 56, 45, 12, 44, 27, 35],
    ]
    assert permute(range(10**12 - 17, 10**12), 10**12, 7, 0) == [
        *[553518471234, 961141795419, 981895244518, 856249629842, 455151187340, 522562207007],
        *[981837802523, 345409909765, 82758376626, 785521384751, 764588489664, 664858528433],
        *[109324540647, 754131003904, 403952753375, 376804952968, 124523957856],
    ]


@pytest.mark.parametrize(
    ("step", "index", "data_rank", "shuffled", "unshuffled"),
    [
        (1, 0, 0, [18, 8, 10], [0, 1, 2]),
        (1, 0, 1, [9, 0, 3], [3, 4, 5]),
        (1, 1, 0, [11, 16, 20], [6, 7, 8]),
        (1, 1, 1, [2, 7, 14], [9, 10, 11]),
        (2, 1, 0, [19, 21, 1], [18, 19, 20]),
        (2, 1, 1, [13, 14, 17], [21, 0, 1]),  # spans two epochs
        (1000, 0, 0, [12, 9, 4], [20, 21, 0]),
        (1000, 0, 1, [2, 12, 20], [1, 2, 3]),
    ],
)
def test_a_micro_batch_holds_the_released_samples(step, index, data_rank, shuffled, unshuffled):
    for shuffle, expected in ((True, shuffled), (False, unshuffled)):
        order = SampleOrder(
            dataset_size=22, global_batch_size=12, micro_batch_size=3, data_ranks=2, seed=7, shuffle=shuffle
        )
        assert order.get_samples(step, index, data_rank) == expected
