"""Builds kernels/. Metadata and tool settings are in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildKernels(build_ext):
    def run(self) -> None:
        build = runpy.run_path(str(ROOT / "kernels" / "build.py"))
        root = ROOT if self.inplace or self.editable_mode else Path(self.build_lib)
        build["build_all"](root / build["LIBRARIES"])

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the libraries use no Python API


setup(
    ext_modules=[Extension("nanotrain.kernels", sources=["kernels/library.cpp"])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
