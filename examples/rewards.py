"""A reward for GRPO: nanotrain finetune --reward examples/rewards.py:brief."""


def brief(completions: list[str], **columns: object) -> list[float]:
    return [1 / (1 + len(text.split())) for text in completions]
