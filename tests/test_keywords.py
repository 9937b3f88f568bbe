import typing

import pytest

from nanotrain import keywords
from nanotrain.config import settings

CASES = [  # and the flags that are parameters of their own, or only for the command
    (settings.Pretrain, keywords.PretrainKeywords, {"data", "eval_data"}),
    (settings.Finetune, keywords.FinetuneKeywords, {"data", "eval_data"}),
    (settings.Generate, keywords.LoadKeywords, {"model", "prompt", "data", "out", "overwrite", "encoding"}),
    (settings.Evaluate, keywords.EvaluateKeywords, {"model", "data", "json"}),
    (settings.Export, keywords.ExportKeywords, {"model", "data"}),
]


def literals(kind):
    if typing.get_origin(kind) is typing.Literal:
        return set(typing.get_args(kind))
    return set().union(*map(literals, typing.get_args(kind)))


@pytest.mark.parametrize("kind,typed,others", CASES, ids=lambda value: getattr(value, "__name__", ""))
def test_every_flag_is_a_typed_keyword_with_the_same_values(kind, typed, others):
    ours, flags = typing.get_type_hints(typed), typing.get_type_hints(kind)
    assert ours.keys() == kind.flags().keys() - others
    assert {name: literals(ours[name]) for name in ours} == {name: literals(flags[name]) for name in ours}
