import random

import numpy as np
import pytest
from sklearn import calibration, metrics

from nanotrain.data.datasets.responses import Responses
from nanotrain.inference.metrics import Scores, token_f1


@pytest.mark.parametrize("seed", range(5))
def test_label_metrics_equal_scikit_learns(seed):
    draw, labels = random.Random(seed), [f"class {number}" for number in range(3 + 4 * seed)]
    wanted = draw.choices(labels, k=200)
    given = [label if draw.random() < 0.6 else draw.choice([*labels[1:], "made up", ""]) for label in wanted]
    scores = Scores(are_labels=True)
    assert [scores.add(f" {answer}\n", label, 1) for answer, label in zip(given, wanted, strict=True)] == [
        answer == label for answer, label in zip(given, wanted, strict=True)
    ]
    results = scores.results()
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(wanted, given))
    assert results["macro_f1"] == pytest.approx(metrics.f1_score(wanted, given, average="macro"))
    by_class = metrics.f1_score(wanted, given, labels=labels, average=None)
    assert [entry["f1"] for entry in results["worst_classes"]] == pytest.approx(sorted(by_class[by_class < 1])[:10])
    names = sorted({*wanted, *given})
    matrix = metrics.confusion_matrix(wanted, given, labels=names)
    matrix[range(len(names)), range(len(names))] = 0
    assert results["confusions"][0]["rows"] == matrix.max()
    for entry in results["confusions"]:
        assert matrix[names.index(entry["label"]), names.index(entry["answer"])] == entry["rows"]


@pytest.mark.parametrize(
    "answer,is_right,is_valid",
    [
        ('{ "b": [1.0, true],\n "a": "\\u00e9" }', True, True),
        ('<think>\nHm.\n</think>\n\n{"a":"\u00e9","b":[1,true]}', True, True),
        ('{"a":"\u00e9","b":[1,1]}', False, True),
        ('{"a":"\u00e9","b":[true,1]}', False, True),
        ('{"a":"\u00e9","b":[1,true],"c":null}', False, True),
        ('{"a":"\u00e9","b":[1,true]} Done.', False, False),
        ('{"a":NaN}', False, False),
        pytest.param("[" * 100_000, False, False, id="deep"),
        (None, False, False),
    ],
)
def test_json_is_compared_as_parsed_values(answer, is_right, is_valid):
    scores = Scores(are_labels=False)
    assert scores.add(answer, '{"a":"\u00e9","b":[1,true]}', 1) == is_right
    assert "macro_f1" not in scores.results()
    assert scores.results()["valid_json"] == is_valid


def test_token_f1_counts_words_in_any_order():
    assert token_f1("The cat, the dog.", "a dog and THE cat") == pytest.approx(2 * (3 / 4) * (3 / 5) / (3 / 4 + 3 / 5))
    assert token_f1("\u4e2d\u6587 ok", "\u4e2d\u56fd ok") == pytest.approx(2 / 3)
    assert token_f1("", "cat") == token_f1("?", "!") == 0


@pytest.mark.parametrize(
    "texts,labels,are_exact",
    [
        (["b", " a", "a", "b\n", ""], ("a", "b"), True),
        (["a", "b", "c", "a"], (), False),
        (["x" * 101] * 4, (), False),
        (['{"a": 1}', '{"a": 2}', "[3]", "no"], (), True),
    ],
)
def test_responses_are_told_apart(texts, labels, are_exact):
    parts = Responses(), Responses()
    for number, text in enumerate(texts):
        parts[number % 2].add(text)
    whole = Responses.joined(parts)
    assert (whole.labels, whole.are_exact) == (labels, are_exact)


def test_the_calibration_error_is_that_of_scikit_learns_curve():
    draw, scores = np.random.default_rng(0), Scores(are_labels=True)
    confidences = np.append(draw.beta(3, 1, 500), 1.0)
    right = draw.random(501) < confidences**2
    for confidence, is_right in zip(confidences, right, strict=True):
        scores.add("a" if is_right else "b", "a", confidence)
    true, foretold = calibration.calibration_curve(right, confidences, n_bins=15)
    counts, results = np.histogram(confidences, 15, (0, 1))[0], scores.results()
    assert results["calibration_error"] == pytest.approx(np.average(abs(true - foretold), weights=counts[counts > 0]))
    for entry in results["coverage"]:
        kept = confidences >= entry["threshold"]
        assert (entry["answered"], entry["accuracy"]) == pytest.approx((kept.mean(), right[kept].mean()))


def test_a_field_counts_where_either_side_has_it():
    scores, wanted = Scores(are_labels=False), '{"a": 1, "b": {"c": "x"}, "items": [{"n": 1}, {"n": 2}], "tags": ["t"]}'
    scores.add(wanted, wanted, 1)
    scores.add('{"a": true, "b": {"c": "x"}, "items": [{"n": 2}, {"n": 1}], "tags": ["t"], "new": 1}', wanted, 1)
    scores.add('{"a": 1, "b": {"c": "invented"}}', '{"a": 1, "b": {}}', 1)
    scores.add("no JSON", '{"a": 1}', 1)
    assert scores.results()["field_accuracy"] == {"a": 2 / 4, "b.c": 2 / 3, "items.n": 1 / 2, "tags": 1}
    assert scores.results()["worst_fields"][0] == {"path": "a", "right": 2, "rows": 4}
