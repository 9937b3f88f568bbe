import pytest

from nanotrain.common import UserError
from nanotrain.config.settings import Generate, Pretrain
from nanotrain.config.values import setting


@pytest.mark.parametrize(
    "name,value,wanted",
    [
        ("steps", 0, "above 0"),
        ("steps", 2.5, "a whole number, above 0"),
        ("steps", True, "a whole number, above 0"),
        ("steps", 10**30, "at most 4,611,686,018,427,387,904"),
        ("lr", float("nan"), "above 0"),
        ("lr", float("inf"), "at most"),
        ("warmup", -1, "0 or more"),
        ("threads", 5000, "above 0 and at most 4,096"),
        ("eval_fraction", 1, "at least 0 and below 1"),
        ("betas", [0.9], "a list of 2 in which each is a number, at least 0 and below 1"),
        ("schedule", "cos", "one of cosine, linear, constant, wsd"),
        ("schedule", "\ud800", "one of cosine"),
        ("data", [1], "a list in which each is text"),
        ("dry_run", "yes", "true or false"),
    ],
)
def test_a_bad_value_is_named_with_what_it_must_be(name, value, wanted):
    with pytest.raises(UserError, match=f"^the label is .*, and must be {wanted}"):
        setting(Pretrain, name, value, "the label")


def test_values_take_their_fields_types():
    assert type(setting(Pretrain, "steps", 1e3, "")) is int and type(setting(Pretrain, "lr", 1, "")) is float
    assert setting(Pretrain, "tokens", "1.5M", "") == 1_500_000 and setting(Pretrain, "data", "a", "") == ("a",)
    assert setting(Generate, "prompt", "~ \udcff", "") == "~ \udcff"
