"""How a command line is taken apart. tests/released/ has the spellings that releases took."""

import pytest
from commands import refused, run


@pytest.mark.parametrize("text", ["-1+2=?", "->", "---", "---\ntitle", "-x", "--a b", "a=b", ""])
def test_a_value_may_start_with_anything(monkeypatch, text):
    prompts = []
    monkeypatch.setattr("nanotrain.jobs.generate.run", lambda settings: prompts.append(settings.prompt))
    run("generate", "--prompt", text, "--model", "m")
    run("generate", f"--prompt={text}", "--model", "m", "--")
    assert prompts == [text, text]


@pytest.mark.parametrize(
    "flags,message",
    [
        ("--lr -1e-3", "--lr is -0.001, and must be above 0."),
        ("--steps many", "--steps is 'many', and must be a whole number"),
        ("--dry-run yes", "unrecognized arguments: yes."),
        ("--out --steps 3", "argument --out: expected one argument."),
        ("--push name", "--push is 'name', and must be owner/name"),
        ("--push a--b/c", "must be owner/name"),
        ("--public", "Add --push"),
    ],
)
def test_a_mistake_gets_one_message(capsys, flags, message):
    assert message in refused(capsys, "pretrain", *flags.split())


@pytest.mark.parametrize("flags", ["--top-k 5", "--top-p 0.9"])
def test_sampling_filters_need_a_temperature(capsys, flags):
    assert "Add --temperature" in refused(capsys, "generate", "--model", "m", *flags.split())
