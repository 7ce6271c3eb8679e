import csv
import json
import math
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

from gfcr_jax import UserError, rewards
from gfcr_jax.data import read_rows
from gfcr_jax.reasoning import Completion

ACCURACY = rewards.relative_accuracy()
BONUS = rewards.map_bonus(ACCURACY)
SCENE = {"chair": [[0, 0], [9, 9]], "coffee table": [[5, 5]]}
ROW = {"answer": "4", "cognitive_map": SCENE}
DIAGONAL = math.sqrt(200)


def reply(drawn, answer=4):
    return f"<think>So <map>{drawn}</map></think><answer>{answer}</answer>"


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        ("b", "B", 1),
        *[("4", "4.2", 1), ("4", "4.21", 0.9), ("4", "3", 0.6), ("4", "6", 0.1), ("4", "6.01", 0)],
        *[("-4", "-5", 0.6), ("-4", "4", 0), ("0", "0.0", 1), ("0", "0.001", 0), ("4", "1e999", 0)],
        *[("4 m", "5m", 0.6), ("4", "about 5 meters", 0.6), ("4 m", "4 cm", 0), ("4", "d = 9/2", 0.8)],
        *[("0.4", "40%", 0), ("40%", "50", 0.6), ("4", "400", 0), ("<answer>4</answer>", "5", 0.6)],
        *[("4", "4 or 8", 0), ("4", "3-5", 0), ("4", "four", 0), ("4", "nan", 0)],
        *[("B", "B", 1), ("(B)", "B", 1), ("B", "C", 0), ("B", "B or C", 0)],
    ],
)
def test_worked_estimates(gold, answer, expected):
    assert ACCURACY(completions=[f"<answer>{answer}</answer>"], answer=[gold]) == [expected]


def test_estimates_agree_with_the_papers_thresholds_in_floats():
    rng = np.random.default_rng(0)
    golds = rng.uniform(0.1, 500, 300)
    answers = golds * rng.uniform(0.3, 1.7, 300)
    expected = ((abs(answers - golds) / golds)[:, None] <= 1 - np.linspace(0.5, 0.95, 10)).mean(axis=1)
    assert len(set(expected)) == 11
    assert ACCURACY(completions=[f"#### {each}" for each in answers], answer=golds.tolist()) == list(expected)


def test_an_estimate_must_be_marked_and_outside_the_reasoning(grade):
    texts = "It could be 4 but who knows", "<think>#### 4", Completion.of("#### 4", in_reasoning=True)
    assert grade(ACCURACY, ROW, *texts) == [(0, "no_answer")] * 3


@pytest.mark.parametrize(
    ("text", "total"),
    [
        (reply(SCENE), 2),
        (reply(SCENE, 5), 1.6),
        (reply(SCENE, 5.2), 0.5),  # not above 0.5, so the map does not count
        (reply("nothing", 5.2), 0.5),
        ("<answer>5</answer>", 0.6),
        ("<think><map>{'chair': [[0, 0]]}</think><answer>5</answer>", 0.6),
        (reply("nothing", 5), 0),
        (reply({"sofa": [[0, 0]]}), 0),
        (reply({"chair": [[40, 40]]}), 0),
        (reply({"chair": [[3, 4]]}), 1 + (1 - 5 / DIAGONAL) / 3),
        (reply({**SCENE, "sofa": [[1, 1]]}), 2),
        (reply({"coffee table": [[x, y] for x in range(10) for y in range(10)]}), 1 + 1 / 100 / 3),
        (reply("{'coffee table': [[5, 5]], 'coffee table': [[1, 1]]}"), 1 + 1 / 2 / 3),
        (reply(f"{SCENE}</map> or <map>{{'chair': [[0, 0]]}}"), 1 + 1 / 3),
        (reply(str(SCENE) + " " * 10_000), 0),
    ],
    ids=lambda value: str(value)[:60],
)
def test_worked_totals(text, total):
    assert rewards.Scorer([ACCURACY, BONUS])([ROW], [text], [[]]).values.sum() == pytest.approx(total)


@pytest.mark.parametrize(
    "drawn",
    [
        f"```json\n{json.dumps(SCENE, indent=2)}\n```",
        "{Chair: [(9, 9), (0, 0)], Coffee Table: [5, 5]}",
        "- **chair**: (0, 0), (9, 9)\n- coffee table: (5.9, 5.0)",
        '{"chair": [["0", "0"], [9, 9], [1, 2, 3]], "coffee table": [[5, 5]]',
    ],
)
def test_a_map_is_read_as_models_write_it(drawn, grade):
    assert grade(BONUS, ROW, reply(drawn)) == [(1, "correct")]


def matrix_score(drawn, gold, size):
    """Takes the least of a matrix of distances, and strikes out its row and column."""
    scores = []
    for name, points in gold.items():
        distances, worth = cdist(np.reshape(drawn.get(name, []), (-1, 2)), points), 0
        for _ in range(min(distances.shape)):
            row, column = np.unravel_index(distances.argmin(), distances.shape)
            worth += 1 - distances[row, column] / np.hypot(size, size)
            distances[row], distances[:, column] = np.inf, np.inf
        scores.append(worth / max(distances.shape))
    return np.average(scores, weights=[len(points) for points in gold.values()])


@pytest.mark.parametrize("size", [4, 10])
def test_generated_grids_agree_with_a_matrix_computation(size):
    rng = np.random.default_rng(size)

    def scene():
        names = rng.choice(["bed", "tv", "trash can", "lamp", "sofa"], rng.integers(1, 5), replace=False)
        return {str(name): rng.integers(size, size=(rng.integers(1, 6), 2)).tolist() for name in names}

    drawn, golds = ([scene() for _ in range(200)] for _ in range(2))
    bonus = rewards.map_bonus(ACCURACY, "scene", size=size)
    found = bonus(completions=list(map(reply, drawn)), answer=["4"] * 200, scene=golds)
    expected = [matrix_score(*pair, size) or -1 for pair in zip(drawn, golds, strict=True)]
    assert found == pytest.approx(expected)


def test_guessing_the_middle_pays_what_the_manual_says(grade):
    cells = [{**ROW, "cognitive_map": {"bed": [x, y]}} for x in range(10) for y in range(10)]
    found = [grade(BONUS, row, reply({"bed": [5, 5]}))[0][0] for row in cells]
    assert (min(found), np.mean(found)) == pytest.approx((0.5, 0.727), abs=1e-3)


def test_a_gold_point_counts_by_its_cell_and_a_padded_class_is_none(grade):
    row = ROW | {"cognitive_map": {"bed": [[0.9, 2.5]], "sofa": float("nan")}}
    assert grade(BONUS, row, reply('{"bed": [[0.9, 2.5]]}')) == [(1, "correct")]


def test_maps_are_read_from_csv_and_parquet(tmp_path, grade):
    scenes = [SCENE, {"Bed": [[1, 2]]}]
    columns = {"question": ["a", "b"], "answer": [4, 4], "cognitive_map": scenes}
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, ["a", 4, json.dumps(scenes[0])], ["b", 4, scenes[1]]])
    pq.write_table(pa.table(columns), tmp_path / "struct.parquet")
    as_map = pa.array(scenes, pa.map_(pa.string(), pa.list_(pa.list_(pa.int64()))))
    pq.write_table(pa.table(columns | {"cognitive_map": as_map}), tmp_path / "map.parquet")
    for name in ("rows.csv", "struct.parquet", "map.parquet"):
        pairs = zip(read_rows(tmp_path / name), scenes, strict=True)
        assert [grade(BONUS, row, reply(scene)) for row, scene in pairs] == [[(1, "correct")]] * 2


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"answer": "left"}, "neither a number nor a choice"),
        ({"answer": None}, "gold answer is empty"),
        ({"cognitive_map": ""}, "is empty"),
        ({"cognitive_map": '{"bed": [[1, 2]'}, "not a list or dict in JSON"),
        ({"cognitive_map": [[1, 2]]}, "not a dict like"),
        ({"cognitive_map": {"bed": [], "tv": None}}, "has no objects"),
        ({"cognitive_map": {"bed": [[1, 2, 3]]}}, r"'bed' at \[1, 2, 3\]"),
        ({"cognitive_map": {"bed": [[1, 64]]}}, "the grid's size, 10"),
        ({"cognitive_map": {"bed": [[1, math.nan]]}}, r"'bed' at \[1, nan\]"),
    ],
)
def test_an_unusable_row_is_an_early_error_that_names_it_and_is_never_scored(cells, reason, grade):
    with pytest.raises(UserError, match=rf"map_bonus reward cannot score 1 of 1 rows \(row 1: .*{reason}"):
        rewards.Scorer(BONUS).check(list(ROW), [ROW | cells])
    assert grade(BONUS, ROW | cells, reply(SCENE), "#### 99") == [(None, "unscorable")] * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rewards.Scorer(ACCURACY).check(["prompt"], []), "needs gold numbers"),
        (lambda: rewards.Scorer(ACCURACY).check(["answer"], [{"answer": "left"}]), "row 1: the gold 'left'"),
        (lambda: rewards.Scorer(BONUS).check(["answer", "map"], []), "reads the column 'cognitive_map'"),
        (lambda: rewards.map_bonus("cognitive_map"), "is not a reward"),
        (lambda: rewards.map_bonus("math", 10), "a column's name"),
        (lambda: rewards.map_bonus("math", size=0), "size must be"),
    ],
)
def test_mistakes_in_the_set_up_are_refused(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_a_map_is_never_run(tmp_path, grade):
    code = f"{{'chair': open({str(tmp_path / 'ran')!r}, 'w')}}"
    assert grade(BONUS, ROW, reply(code)) == [(-1, "bad_format")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("piece", ["[", '{"a":', "(99,99)", "9", "a ", "'", "[ ", "<map>"])
def test_huge_or_deeply_nested_output_takes_little_time(piece, grade):
    start = time.process_time()
    texts = [reply("chair: " + piece * (length // len(piece))) for length in (9_900, 200_000)]
    assert grade(BONUS, ROW, *texts) == [(-1, "bad_format")] * 2
    assert grade(ACCURACY, ROW, f"<answer>{piece * 20_000}</answer>")[0][0] == 0
    assert time.process_time() - start < 2


def test_a_completion_past_the_limit_is_counted_by_both():
    scores = rewards.Scorer([ACCURACY, BONUS])([ROW], [" " * 2**21 + reply(SCENE)], [[]])
    assert (scores.values.tolist(), scores.failures.tolist()) == ([[0, 0]], [[0, 1], [0, 1]])
