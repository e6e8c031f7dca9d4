"""The flags that `patchkit bench` recommends for DDTree."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patches.ddtree.files.ddtree import schedule as ddtree_schedule
from patches.ddtree.smoke import bench

BUDGETS = [16, 32, 64]


def recommend(rows):
    """Each row is the tokens a second of the chain, then of each budget that fitted."""
    names = ["DFLASH", *(f"DDTREE {budget}" for budget in BUDGETS)]
    speeds = {load: dict(zip(names, row, strict=False)) for load, row in rows.items()}
    return " ".join(bench.recommend(BUDGETS, speeds)).replace("--speculative-ddtree-", "")


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ({1: [100, 120, 130, 140], 8: [500, 560, 520, 400]}, "budget 64 schedule 1:64,8:16"),
        ({1: [100, 120, 110, 90], 4: [9, 11, 8, 7], 8: [9, 8, 7, 6]}, "budget 16 schedule 4:16"),
        ({1: [100, 90, 80, 70]}, "schedule chain"),
        ({1: [100, 120, 121, 122]}, "budget 16 schedule 1:16"),
        ({1: [10, 12, 13, 14], 4: [10, 12], 16: [10]}, "budget 64 schedule 1:64,4:16"),
    ],
)
def test_each_load_gets_the_smallest_budget_that_is_clearly_fastest(rows, flags):
    assert recommend(rows) == flags


def test_a_tree_that_wins_only_past_a_heavier_loss_is_left_out():
    rows = {1: [324, 376, 353, 271], 8: [1446, 1124, 820, 476], 32: [1619, 1868, 1098, 533]}
    assert recommend(rows) == "budget 16 schedule 1:16"


@given(st.dictionaries(st.integers(1, 64), st.tuples(*[st.floats(1, 1e4)] * 4), min_size=1))
def test_the_server_accepts_every_recommended_schedule_as_it_is(rows):
    schedule = recommend(rows).split()[-1]
    assert str(ddtree_schedule.parse_schedule(schedule, ceiling=64, block_size=16)) == schedule


def test_the_sweep_knows_the_servers_largest_budget():
    assert bench.MAX_BUDGET == ddtree_schedule.MAX_BUDGET
