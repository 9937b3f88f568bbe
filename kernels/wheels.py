"""Builds the wheels for Linux, macOS and Windows on one machine, and checks that each holds the right libraries.

It needs `pip install build`, and no compiler.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = runpy.run_path(str(ROOT / "kernels" / "build.py"))
_ELF_X86, _ELF_ARM, _MACH_O_ARM, _PE_X86 = b"\x3e\0", b"\xb7\0", b"\xcf\xfa\xed\xfe\x0c\0\0\x01", b"PE\0\0\x64\x86"


def runs_on(library: bytes) -> tuple[str, bool] | None:
    """By its header: the system, and whether the processor is x86."""
    if library.startswith(b"\x7fELF") and library[18:20] in (_ELF_X86, _ELF_ARM):
        return "linux", library[18:20] == _ELF_X86
    if library.startswith(_MACH_O_ARM):
        return "darwin", False
    if library.startswith(b"MZ") and library.startswith(_PE_X86, int.from_bytes(library[60:64], "little")):
        return "win32", True
    return None


def check(wheel: Path, tag: str) -> None:
    target, folder = BUILD["WHEELS"][tag], BUILD["LIBRARIES"].as_posix()
    wanted = {
        f"{folder}/{target.library_name(name)}": (target.system, target.is_x86) for name in target.instruction_sets
    }
    with zipfile.ZipFile(wheel) as archive:
        found = {name: runs_on(archive.read(name)) for name in archive.namelist() if name.startswith(f"{folder}/")}
    if found != wanted:
        sys.exit(f"error: {wheel.name} should hold {wanted}, and holds {found}.")


def build(tag: str, out: Path) -> Path:
    """By way of a source distribution, so that nothing stale in the clone gets in."""
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        command = [sys.executable, "-m", "build", "--outdir", scratch, str(ROOT)]
        done = subprocess.run(command, env=os.environ | {"NANOTRAIN_WHEEL": tag}, cwd=scratch, capture_output=True)
        if done.returncode:
            sys.exit(f"{(done.stdout + done.stderr).decode(errors='replace')}\nerror: the {tag} wheel did not build.")
        (wheel,) = Path(scratch).glob("*.whl")
        check(wheel, tag)
        return wheel.replace(out / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BUILD["WHEELS"], default=list(BUILD["WHEELS"]))
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for tag in arguments.only:
        print(build(tag, arguments.out.resolve()), flush=True)


if __name__ == "__main__":
    main()
