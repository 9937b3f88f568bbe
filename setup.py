"""Builds kernels/. Metadata and tool settings are in pyproject.toml."""

import os
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = runpy.run_path(str(ROOT / "kernels" / "build.py"))
WHEEL = os.environ.get("NANOTRAIN_WHEEL")  # a platform tag, from kernels/wheels.py
TARGET = BUILD["WHEELS"][WHEEL] if WHEEL else BUILD["HERE"]


class BuildKernels(build_ext):
    def run(self) -> None:
        root = ROOT if self.inplace or self.editable_mode else Path(self.build_lib)
        is_whole = BUILD["build_all"](root / BUILD["LIBRARIES"], TARGET)
        if WHEEL and not is_whole:  # an install goes on without them
            raise SystemExit(f"error: the kernels for {WHEEL} did not build.")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", WHEEL or super().get_tag()[2]  # the libraries use no Python API


setup(
    setup_requires=[BUILD["ZIG"]] if BUILD["needs_zig"](TARGET) else [],
    ext_modules=[Extension("nanotrain.kernels", sources=["kernels/library.cpp"])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
