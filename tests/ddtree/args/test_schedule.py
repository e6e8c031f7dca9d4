import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tree_step import common

parse_schedule = common("schedule").parse_schedule


def budgets(text, sizes, ceiling=64, block_size=16, **options):
    schedule = parse_schedule(text, ceiling=ceiling, block_size=block_size, **options)
    return ["chain" if tier.chain else tier.budget for tier in map(schedule.tier_for, sizes)]


@st.composite
def schedules(draw):
    sizes = sorted(draw(st.sets(st.integers(1, 40), min_size=1, max_size=5)))
    widths = draw(st.lists(st.integers(1, 1024), min_size=len(sizes), max_size=len(sizes)))
    entries = zip(sizes, sorted(widths, reverse=True), strict=True)
    listed = ",".join(f"{size}:{budget}" for size, budget in entries)
    text = draw(st.sampled_from([listed, f"{listed},*:1", "auto", "fixed", "chain"]))
    limits = {"ceiling": draw(st.integers(1, 1024)), "block_size": draw(st.integers(2, 32))}
    return parse_schedule(text, hybrid=draw(st.booleans()), **limits), limits


def test_a_dense_model_starts_at_the_ceiling_and_ends_at_the_chain():
    sizes = [1, 4, 5, 8, 9, 16, 17, 500]
    assert budgets("auto", sizes) == [64, 64, 32, 32, 16, 16, "chain", "chain"]
    assert budgets("auto", [1, 2, 3], ceiling=1024) == [1024, 128, 64]


def test_a_hybrid_model_starts_at_16_and_runs_the_chain_by_eight_requests():
    assert budgets("auto", [1, 4, 5, 8], hybrid=True) == [16, 16, "chain", "chain"]


def test_the_named_schedules_ignore_the_load():
    assert budgets(" Fixed ", [1, 999]) == [64, 64]
    assert budgets("chain", [1, 999]) == ["chain", "chain"]


def test_a_list_is_clipped_to_the_ceiling_and_a_star_keeps_a_tree_at_any_load():
    assert budgets("2:100, 4:32, *:8", [2, 3, 999]) == [64, 32, 8]


def test_the_chain_is_the_drafters_block_with_one_candidate_a_position():
    tree, chain = parse_schedule("4:64", ceiling=64, block_size=16).tiers
    assert (chain.width, chain.topk_cap(8)) == (16, 1)
    assert (tree.width, tree.topk_cap(8), tree.topk_cap(None)) == (65, 8, None)


@given(schedules())
def test_the_budget_never_rises_with_the_load_or_passes_the_ceiling(drawn):
    schedule, limits = drawn
    found = [schedule.tier_for(size).budget for size in range(1, 50)]
    assert found == sorted(found, reverse=True)
    assert 1 <= found[-1] <= found[0] == schedule.max_width - 1 <= limits["ceiling"]


@given(schedules(), st.integers(1, 50))
def test_max_nodes_is_the_largest_step(drawn, largest):
    schedule, _ = drawn
    steps = (size * schedule.tier_for(size).width for size in range(1, largest + 1))
    assert schedule.max_nodes(largest) == max(steps)


@given(schedules())
def test_the_workers_read_back_the_schedule_that_the_arguments_resolved(drawn):
    schedule, limits = drawn
    assert parse_schedule(str(schedule), **limits) == schedule


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "not BATCH:BUDGET"),
        ("4=64", "not BATCH:BUDGET"),
        ("4:64,", "not BATCH:BUDGET"),
        ("0:8", "starts at 1"),
        ("4:0", "1 to 1024"),
        ("4:1025", "1 to 1024"),
        ("4:8,4:4", "must rise"),
        ("4:8,8:16", "must rise"),
        ("*:8,4:4", "must rise"),
        pytest.param("1:1," * 1000, "the limit is 16", id="long"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause_and_an_example(text, problem):
    with pytest.raises(ValueError, match=f"--speculative-ddtree-schedule .*{problem}.*4:64,16:16"):
        parse_schedule(text, ceiling=64, block_size=16)


@given(schedules(), st.integers(1, 48), st.integers(0, 48))
def test_the_pool_holds_every_step_and_its_price_covers_it_when_memory_admits_fewer_requests(
    drawn, admitted, turned_away
):
    schedule, _ = drawn
    rows, narrowest = admitted + 1, schedule.tiers[-1].width
    allocated = rows * schedule.pool_width(admitted)
    priced = rows * narrowest + schedule.extra_nodes(admitted + turned_away)
    assert schedule.max_nodes(admitted) <= allocated < priced + rows  # A width is a whole number.
