"""The random numbers of a loop. A change alters every run that resumes from an older checkpoint.

Every expected value was computed by commit 206a182. Do not regenerate one from later code.
"""

import json

from harness import SCRIPTS

# The first integer from each of the generators of torch, NumPy and `random`.
DRAWS_OF_ALL_RANKS = {
    "start": [24577, 46608, 59281],
    "once before the loop": [23779, 48377, 7627],
    "after once before the loop": [63726, 40192, 52456],
    "step": [13687, 11840, 18438],
    "update": [31349, 11110, 26471],
    "once 1": [1527, 536, 20812],
    "after once 1": [56018, 24694, 36155],
    "once 2": [23488, 13552, 19870],
    "after once 2": [61671, 29930, 24633],
    "end": [53492, 18412, 32868],
    "once after the loop": [23779, 48377, 7627],
    "after once after the loop": [63726, 40192, 52456],
}
DRAWS_BY_RANK = [
    {
        "compute 0": [28312, 44439, 17382],
        "compute 1": [25518, 62880, 36489],
        "load 0": [1748, 32263, 61366],
        "load 1": [6858, 36718, 6084],
    },
    {
        "compute 0": [20575, 61591, 45478],
        "compute 1": [46455, 54680, 42813],
        "load 0": [6201, 53030, 57215],
        "load 1": [45680, 53040, 18817],
    },
]


def test_a_loop_draws_the_released_random_numbers(everstep):
    everstep.start(f"script={SCRIPTS / 'record_seeds.py'}", "replicas=1", "ranks_per_replica=2").succeeded()
    for rank, expected in enumerate(DRAWS_BY_RANK):
        draws = json.loads((everstep.directory / f"draws-{rank}.json").read_text())
        assert draws == DRAWS_OF_ALL_RANKS | expected
