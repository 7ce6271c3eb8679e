"""The table of what differs between configs."""

import gfcr_jax as gfcr
from gfcr_jax.reporting._differences import differences
from tests.reporting.logs import config, part, rows, write_run


def table(*configs):
    return {key: [cell and cell.text for cell in cells] for key, cells in differences(configs).items()}


def test_only_keys_that_differ_are_shown():
    faster = config(optimizer={"algorithm": "adam", "learning_rate": 1e-5}, newer=None)
    assert table(config(), faster, config(seed=0.0) | {"changes": [{"key": "seed"}]}) == {
        "optimizer.learning_rate": ["1e-06", "1e-05", "1e-06"],
        "newer": ["-", "None", "-"],
    }


def test_a_parts_arguments_are_compared_among_the_runs_that_have_it():
    configs = [config(part("sync")), *(config(part("april", oversample=n, refill=True)) for n in (2, 4))]
    assert table(*configs) == {
        "chain.sync": ["yes", "-", "-"],
        "chain.april": ["-", "yes", "yes"],
        "chain.april.oversample": [None, "2", "4"],
    }
    assert differences(configs)["chain.april"][1].note == "april(oversample=2, refill=True)"


def test_the_order_of_the_parts_counts():
    a, b = part("a"), part("b")
    assert table(config(a, b), config(b, a)) == {"chain.order": ["a + b", "b + a"]}


def test_functions_are_compared_by_name_then_by_code_and_what_they_read():
    rewards = [
        {"function": "exact", "code": "aa"},
        {"function": "close", "code": "bb"},
        {"function": "close", "code": "cc", "reads": {"tolerance": 0.1}},
    ]
    assert table(*(config(reward=reward) for reward in rewards)) == {
        "reward": ["exact", "close", "close"],
        "reward.code": [None, "bb", "cc"],
        "reward.tolerance": [None, "-", "0.1"],
    }


def test_long_texts_are_shown_where_they_part():
    first, second = table(*(config(system="Be brief. " * 50 + end) for end in ("Yes.", "No.")))["system"]
    assert (first, second) == ("...Be brief. Be brief. Yes.", "...Be brief. Be brief. No.")


def test_a_run_with_no_config_is_named_and_left_out(tmp_path):
    folders = [write_run(tmp_path / name, rows(0), config=config()) for name in "ab"]
    page = gfcr.report(*folders, write_run(tmp_path / "old", rows(0))).html
    assert "The recorded configs are the same." in page
    assert "Left out, with no config.json: old." in page
