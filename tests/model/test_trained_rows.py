"""Rows of a frozen head that are trained beside LoRA."""

import torch
import torch.nn.functional as F
from tiny import load_ours, random_model

from nanotrain.model import lora


def test_log_probabilities_see_trained_rows_and_more_rows_keep_the_earlier_ones(tmp_path):
    theirs = random_model("phi")
    theirs.save_pretrained(tmp_path)
    ours, values = load_ours(tmp_path, torch.float32)[0], torch.randn(2, 160)
    lora.train_rows(ours, {"head": [9, 4]})
    ours.head.values.data.copy_(values)
    theirs.lm_head.weight.data[[9, 4]] = values
    hidden, targets = torch.randn(4, 160), torch.tensor([4, 9, 2, 300])
    expected = -F.cross_entropy(theirs.lm_head(hidden), targets, reduction="none")
    torch.testing.assert_close(ours.head.log_probs(hidden, targets), expected)
    lora.train_rows(ours, {"head": [2, 4, 9]})
    torch.testing.assert_close(ours.head.log_probs(hidden, targets), expected)
