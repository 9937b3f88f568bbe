import json

from commands import metrics, refused, run, summary


def test_it_shows_what_differs_and_how_each_run_ended(tmp_path, finetuning, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = [*finetuning, "--eval-fraction", 0.2]
    run("finetune", *flags, "--out", "a")
    run("finetune", *flags, "--lr", 0.001, "--system", "Be\x1b[2J brief", "--out", "b$")
    run("finetune", *flags, "--stop-after-minutes", 1e-9, "--out", "stopped")
    capsys.readouterr()
    run("compare", "a", "--json", "b$/final", "stopped")
    a, b, stopped = json.loads(capsys.readouterr().out)["runs"]
    assert a["settings"].keys() == {"lr", "system", "content.examples"}
    assert (a["settings"]["lr"], b["settings"]["lr"]) == (0.002, 0.001)
    assert b["best_eval_loss"] == summary(tmp_path / "b$")["best_eval_loss"] and b["finished"]
    assert (stopped["finished"], stopped["steps"]) == (False, 1)
    assert stopped["final_loss"] == metrics(tmp_path / "stopped")[0]["loss"]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")

    run("compare", "a", "b$")
    table = capsys.readouterr().out
    assert ["lr", "0.002", "0.001"] in [line.split() for line in table.splitlines()] and "\x1b" not in table
    assert "no place for the plot" in refused(capsys, "compare", "a", "--out", "a/loss.png")
    assert "holds no run" in refused(capsys, "compare", "a", "absent")
    assert "no runs" in refused(capsys, "compare")
