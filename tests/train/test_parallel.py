"""Several gloo processes on loopback, against one process with the same global batch."""

import functools
import os
import signal
import subprocess
import sys

import pytest
from commands import assert_close_metrics, assert_same_run, run, summary, write_examples, write_shape
from gloo_ranks import FP32, assert_matches, free_port, started, together
from shared_data import ROOT

from nanotrain.train.trainer import Trainer

both_ways = pytest.mark.parametrize("way", [[], ["--shard"]], ids=["ddp", "fsdp2"])


@pytest.fixture(params=["pretrain", "finetune"])
def job(request, tmp_path, pretraining, finetuning):
    """Without a batch size. The rows are uneven, take one pass each, and leave a last step of one row."""
    if request.param == "pretrain":
        return ["pretrain", *pretraining, "--eval-fraction", 0.03, "--eval-every", 3, *FP32]
    write_examples(finetuning[3], 20)
    lengths = ["--epochs", 1, "--eval-fraction", 0.15, "--eval-every", 2, "--pass-tokens", 110, "--lr", 1e-3]
    return ["finetune", *finetuning[:5], *lengths, "--lora-dropout", 0.2, *FP32]


@both_ways
def test_two_processes_match_one(tmp_path, job, way):
    run(*job, "--batch-size", 4, "--out", tmp_path / "one")
    printed = together(tmp_path, *job, *way, "--batch-size", 2, "--out", tmp_path / "two")
    assert f"2 processes ({'FSDP2' if way else 'DDP'})" in printed
    assert_matches(tmp_path / "two", tmp_path / "one")


@both_ways
def test_two_processes_that_share_starts_match_one_that_does_not(tmp_path, finetuning, way):
    job = ["finetune", *finetuning[:5], "--steps", 3, "--lr", 1e-3, "--lora-dropout", 0, *FP32]
    run(*job, "--batch-size", 8, "--no-share-starts", "--out", tmp_path / "one")
    together(tmp_path, *job, *way, "--batch-size", 4, "--out", tmp_path / "two")
    assert summary(tmp_path / "two")["computed_tokens"] < 0.9 * summary(tmp_path / "one")["computed_tokens"]
    assert_matches(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(
    "flags", [["--shard", "--recompute"], ["--optimizer", "muon", "--lr", 1e-3]], ids=["fsdp2", "muon"]
)
def test_three_processes_with_uneven_shards_or_muon(tmp_path, pretraining, flags):
    run("pretrain", *pretraining, *FP32, *flags, "--batch-size", 6, "--out", tmp_path / "one")
    together(tmp_path, "pretrain", *pretraining, *FP32, *flags, "--batch-size", 2, "--out", tmp_path / "out", size=3)
    assert_matches(tmp_path / "out", tmp_path / "one")


def test_sharding_blocks_that_pass_their_stream_on_matches_one_process_without_a_warning(tmp_path, pretraining):
    write_shape(pretraining[3], model_type="gpt_neox")
    run("pretrain", *pretraining, *FP32, "--out", tmp_path / "one")
    flags = ["--shard", "--batch-size", 2, "--out", tmp_path / "two"]
    printed = together(tmp_path, "pretrain", *pretraining, *FP32, *flags)
    assert "Warning" not in printed
    assert_close_metrics(tmp_path / "two", tmp_path / "one", 1e-5)


@both_ways
@pytest.mark.one_in(3)
def test_a_killed_rank_resumes_exactly_and_goes_on_in_one_process(tmp_path, job, way):
    arguments = [*job, *way, "--batch-size", 2, "--save-every", 1]
    together(tmp_path, *arguments, "--out", tmp_path / "whole")
    kill = functools.partial(kill_at_step, 3)
    survivor, victim = started(tmp_path, *arguments, "--out", tmp_path / "out", on_last=kill)
    assert victim.wait() == -signal.SIGKILL and survivor.wait() == 2 and "another process" in survivor.printed
    subprocess.run(["cp", "-r", tmp_path / "out", tmp_path / "alone"], check=True)
    assert "step-2" in together(tmp_path, *arguments, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    run(*arguments, "--out", tmp_path / "alone")
    assert_matches(tmp_path / "alone", tmp_path / "whole")


def kill_at_step(step):
    launch = Trainer.forward_backward
    Trainer.forward_backward = lambda self, *a: (
        os.kill(os.getpid(), 9) if self.state.step + 1 == step else launch(self, *a)
    )


def signal_at_step_2():
    launch = Trainer.forward_backward
    Trainer.forward_backward = lambda self, *a: (
        self.state.step == 1 and os.kill(os.getpid(), signal.SIGTERM),
        launch(self, *a),
    )


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, pretraining):
    ranks = started(tmp_path, "pretrain", *pretraining, "--out", tmp_path / "out", on_last=signal_at_step_2)
    assert [rank.wait() for rank in ranks] == [143, 143] and (tmp_path / "out/checkpoints/step-2").is_dir()


def test_the_leaders_error_ends_every_rank_and_is_said_once(tmp_path, pretraining):
    pretraining[1].write_text("Too short.")
    ranks = started(tmp_path, "pretrain", *pretraining, "--out", tmp_path / "out")
    assert [(rank.wait(), rank.printed.count("error: ")) for rank in ranks] == [(2, 1), (2, 0)]


@pytest.mark.slow
def test_two_torchrun_agents(tmp_path, pretraining):
    run("pretrain", *pretraining, *FP32, "--out", tmp_path / "one")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1]
    launch += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags = ["-m", "nanotrain.pretrain", *pretraining, *FP32, "--batch-size", 2, "--out", tmp_path / "two"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    agents = [
        subprocess.Popen(list(map(str, [*launch, "--node-rank", node, *flags])), cwd=ROOT, env=environment)
        for node in range(2)
    ]
    try:
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert summary(tmp_path / "two")["hardware"]["processes"] == 2
    assert_matches(tmp_path / "two", tmp_path / "one")


_THREADS_AT_EXIT = """
import atexit, glob, torch
from nanotrain.train import distributed
count = lambda: print(sum("gloo" in open(name).read() for name in glob.glob("/proc/self/task/*/comm")))
atexit.register(count)
kept = distributed.join(torch.device("cpu"))
kept.gather(0)
count()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_no_thread_of_the_groups_is_left_when_python_shuts_down():
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", _THREADS_AT_EXIT]
    ranks = [subprocess.Popen(command, cwd=ROOT, env=shared | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    for rank in ranks:
        running, at_exit = map(int, rank.communicate(timeout=200)[0].split()[-2:])
        assert running > 0 and at_exit == 0
