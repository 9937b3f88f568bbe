"""What torchrun tells each process through its environment."""

import os


def is_distributed() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_main() -> bool:
    return not is_distributed() or os.environ["RANK"] == "0"


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
