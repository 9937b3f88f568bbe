"""The built-in rewards, and how a user's are called and checked."""

import numpy as np
import pytest
import torch

from nanotrain.common import UserError
from nanotrain.data.datasets.prompt_rows import Prompt
from nanotrain.train.objectives import rewards
from nanotrain.train.objectives.built_in_rewards import BUILT_IN


@pytest.mark.parametrize(
    "name,text,reference,expected",
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", '<think>Hm</think>{"b": 2, "a": 1}', '{"a":1,"b":2}', 1),
        ("exact_match", "Paris", None, None),
        ("final_number", "12 + 1,222 = $1,234.00.", "She has 5.\n#### 1234", 1),
        ("final_number", "It is 7, not 8", "7", 0),
        ("final_number", "3 - 10 = -7", "-7", 1),
        ("final_number", "3 - 10 = 7", "-7", 0),
        ("final_number", "pages 3-7", "7", 1),
        ("final_number", "1,2,30", "30", 1),
        ("final_number", "about .5", "1/2", 1),
        ("final_number", "3/2", "1/2", 0),
        ("final_number", "<think>4</think>I cannot say", "4", 0),
        ("final_number", "9" * 5000, "9", 0),
        ("final_number", "4", "four", None),
        ("final_number", "5", "2,5", None),
        ("final_number", r"\boxed{2}", r"\frac{1}{2}", 0),
        ("final_number", "-0.5", r"\dfrac{-1}{2}", 1),
        ("final_number", "0.00001", "1e-05", 1),
        ("final_number", "<think>so 4", "4", 0),
        ("final_number", r"So \boxed{3{,}250}.", "3250", 1),
        ("final_number", r"That makes 3\,250 in all", "3250", 1),
        ("final_number", r"That makes 3\,250 in all", "250", 0),
        ("final_number", r"\boxed{3\,250}", "3,250", 1),
        ("final_number", r"1\frac{3}{4}", "1.75", 1),
        ("final_number", r"We need $1\frac{3}{4}$ cups", "0.75", 0),
        ("final_number", "We need 1 3/4 cups", "1.75", 1),
        ("final_number", "结果为-12度", "-12", 1),
        ("final_number", "结果为-12度", "12", 0),
        ("final_number", "It fell to \u201312", "-12", 1),
        ("final_number", "A loss of -$5", "-5", 1),
        ("final_number", r"\boxed{9} m^3", "9", 1),
        ("final_number", r"\boxed{3}, no: \boxed{9\text{ m}} in 2 steps", "9", 1),
        ("final_number", "It holds 9 m^3", "9", 1),
        ("final_number", "It is 10^3", "1000", 1),
        ("final_number", r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        ("final_number", "3", r"2\sqrt{3}", 0),
        ("final_number", "0.0000001", "0.0000002", 0),
        ("final_number", "1200.0", "1.2e3", 1),
        ("final_number", "123456789012345678901", "123456789012345678902", 0),
        ("final_number", r"The answer is $2\sqrt{3}$", "3", 0),
        ("final_number", r"The answer is $\sqrt{3}$.", r"\sqrt{3}", 1),
        ("final_number", r"So it is \(2\pi\)", "2", 0),
        ("final_number", "The answer is $10^{3}$", "1000", 1),
        ("final_number", "Since $2^3 = 8$, we have 9", "9", 1),
        ("final_number", "From $5 to $7", "7", 1),
        ("final_number", r"It is $5 \times 10^8$ m/s", r"3 \times 10^8 m/s", 0),
        ("final_number", r"It is $3 \times 10^8$ m/s", "300,000,000", 1),
        ("final_number", "7", "x^2+7", 0),
        ("final_number", "7", "(3, 7)", 0),
        ("final_number", "It's 3:30", "4:30", 0),
        ("final_number", "It's 4:30", "4:30", 1),
        ("final_number", "2024-03-05", "2021-07-05", 0),
        ("final_number", "Sure. <think>maybe 5", "5", 0),
        ("final_number", r"\boxed{1.2e3}", "1200", 1),
        ("final_number", r"\boxed{5 cm^2}", "5", 1),
        ("final_number", r"答案是\boxed{5个}", "5", 1),
        ("final_number", r"\boxed{€18}", "18", 1),
        ("final_number", r"\boxed{5x}", "5", 0),
        ("final_number", "1,000/4", "250", 1),
        ("final_number", "It is 2\xbd cups", "2.5", 1),
        ("final_number", r"\boxed{42} I put it in \boxed{}", "42", 1),
        ("exact_match", "<|channel>thought\nHm\n<channel|>Paris", "Paris", 1),
        ("final_number", "<|channel>thought\nso 4", "4", 0),
        ("valid_json", ' {"a": [1]}\n', None, 1),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", 'Here: {"a": 1}', None, 0),
        ("valid_json", "42", None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_ones(name, text, reference, expected):
    assert BUILT_IN[name](text, reference) == expected


def values_of(function, given="Q"):
    prompts = [Prompt(given, {"Gold Answer": n, "notes": [n]}, None, "", f"row {n}") for n in (1, 2)]
    completions = [
        rewards.Completion(prompt, np.zeros(1), [7, 0], text, False, text) for prompt in prompts for text in "ab"
    ]
    reward = rewards.for_rows(rewards.Reward("mine", function), ["Gold Answer", "notes"])
    found = rewards.of_completions([reward], completions)[:, 0].tolist()
    assert prompts[0].columns["notes"] == [1]
    return found


async def later(completions):
    return [True] * len(completions)


@pytest.mark.parametrize(
    "function,expected",
    [
        (lambda gold_answer: gold_answer, [1, 1, 2, 2]),
        (lambda completions, **rest: np.array(rest["Gold Answer"]), [1, 1, 2, 2]),
        (lambda completions, scale=3: torch.tensor([scale * (text == "a") for text in completions]), [3, 0, 3, 0]),
        (lambda completion_ids: map(len, completion_ids), [2] * 4),
        (lambda notes: [np.float32(own.append(0) or 1) for own in notes], [1] * 4),
        (later, [1] * 4),
    ],
)
def test_a_function_gets_what_it_asks_for(function, expected):
    assert values_of(function) == expected


def test_completions_are_turns_where_the_prompts_are():
    def check(prompts, completions):
        assert prompts[0] == turns and completions[1] == [{"role": "assistant", "content": "b"}]
        return [0] * 4

    turns = [{"role": "user", "content": "Q"}]
    assert values_of(check, turns) == [0] * 4


@pytest.mark.parametrize(
    "function,cause",
    [
        (lambda gold_answer: [1 / (n - 2) for n in gold_answer], r"mine failed on row 2, with ZeroDiv.*py, line \d+"),
        (lambda completions: exit(1), "mine failed on row 1, with SystemExit"),
        (lambda completions: [1], r"mine returned 1 value\(s\) for the 4 completions of row 1 and 1 more"),
        (lambda completions: 1.0, "mine returned 1.0 for"),
        (lambda completions: [0, 0, 0, float("nan")], "mine gave nan for row 2, where the completion was 'b'"),
        (lambda completions: [0, "1", 0, 0], "mine gave '1' for row 1"),
        (lambda completions: [10**400] * 4, "must give a finite number"),
        (lambda completions, solution: [], "takes solution, which is no column .*Gold Answer, notes"),
    ],
)
def test_a_fault_is_named_with_its_row(function, cause):
    with pytest.raises(UserError, match=cause):
        values_of(function)


def test_no_rewards_metric_is_named_as_a_spread_is():
    functions = {f"python:{name}": len for name in ("length", "length_std", "std")}
    assert [reward.name for reward in rewards.load(list(functions), functions)] == ["length", "length_std_2", "std_2"]
