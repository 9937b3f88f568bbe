"""Runs nanotrain on a rented GPU at modal.com. From the root of a clone:

modal secret create huggingface HF_TOKEN=hf_...
modal run --detach examples/modal_run.py --command "pretrain --recipe qwen2-19m --push you/qwen2-19m"
"""

import shlex
import subprocess
from pathlib import Path

import modal

app = modal.App("nanotrain")
volume = modal.Volume.from_name("nanotrain", create_if_missing=True)  # runs and downloads outlive the container
image = (
    modal.Image.debian_slim(python_version="3.12")
    .apt_install("g++")
    .add_local_dir(Path(__file__).parents[1], "/src", copy=True, ignore=[".*", "build", "runs", "**/*.so"])
    .run_commands("pip install /src")
    .env({"HF_HOME": "/volume/huggingface"})
)


@app.function(
    image=image,
    gpu="H100",
    timeout=24 * 3600,
    retries=3,  # the same command resumes, after a timeout or a lost machine
    volumes={"/volume": volume},
    secrets=[modal.Secret.from_name("huggingface", required_keys=["HF_TOKEN"])],
)
def train(command: str) -> None:
    try:
        subprocess.run(["nanotrain", *shlex.split(command)], cwd="/volume", check=True)
    finally:
        volume.commit()


@app.local_entrypoint()
def main(command: str) -> None:
    train.remote(command)
