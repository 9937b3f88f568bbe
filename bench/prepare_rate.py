"""Times `prepare` beside the bare tokenizer: python bench/prepare_rate.py TEXT_FILE TOKENIZER_JSON."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers

ROOT = Path(__file__).resolve().parents[1]


def bare_rate(text: Path, tokenizer: Path) -> float:
    """Bytes a second of `encode_batch_fast` alone, on the first 50M characters in batches of 128 x 8,192."""
    with text.open(encoding="utf-8") as file:
        head = file.read(50_000_000)
    pieces = [head[first : first + 8192] for first in range(0, len(head), 8192)]
    encoder, started = tokenizers.Tokenizer.from_file(str(tokenizer)), time.perf_counter()
    for first in range(0, len(pieces), 128):
        encoder.encode_batch_fast(pieces[first : first + 128], add_special_tokens=False)
    return len(head.encode()) / (time.perf_counter() - started)


def main(text: Path, tokenizer: Path) -> None:
    before = bare_rate(text, tokenizer)
    with tempfile.TemporaryDirectory() as out:
        flags, started = ["--data", str(text), "--tokenizer", str(tokenizer), "--out", out], time.perf_counter()
        subprocess.run([sys.executable, "-m", "nanotrain.prepare", *flags], cwd=ROOT, check=True)
        ours = text.stat().st_size / (time.perf_counter() - started)
    bare = (before + bare_rate(text, tokenizer)) / 2
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{ours / 1e6:.2f} MB/s, {ours / bare:.0%} of the bare tokenizer's {bare / 1e6:.2f}; peak {peak / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
