"""In fp32, ten steps of each job give the losses that release 0.2 gave."""

import pytest
from released.surface import STORED, assert_metrics, copy_here, read_json, run

CURVES = read_json(STORED / "curves" / "curves.json")
# The kernels and the reference ops differ by up to 1e-6 in the losses, and 1e-5 in the gradient's norm.
TOLERANCES = {"lr": 1e-9, "loss": 1e-5, "eval_loss": 1e-5, "grad_norm": 1e-4}


@pytest.mark.parametrize("name", CURVES)
def test_ten_steps_give_the_released_losses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_here("curves")
    command = CURVES[name]["command"]
    own_masks = "--no-share-starts" if "--lora" in command else ""  # LoRA has dropout, which sharing rows share
    dropout = "--lora-dropout 0.05" if "--lora" in command and "--lora-dropout" not in command else ""  # its default
    rates = "--lr 8e-3 --embedding-lr 0.014" if name == "muon" else ""  # likewise
    run(f"{command} {own_masks} {dropout} {rates} --out run")
    assert_metrics("run", CURVES[name]["metrics"], TOLERANCES)
