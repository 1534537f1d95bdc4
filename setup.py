"""List the packages. Everything else is in pyproject.toml.

`gpu_prep/triton_kernels` and `gpu_prep/configs` are symbolic links to top-level directories, so
that nothing installs under the import name `triton_kernels`, which other projects use. A checkout
without symbolic links, which is Git's default on Windows, has text files there instead.
"""

from pathlib import Path

from setuptools import find_namespace_packages, setup

LINKS = "configs", "triton_kernels"
unlinked = {f"gpu_prep.{name}": name for name in LINKS if not Path("gpu_prep", name).is_dir()}
setup(
    packages=[*find_namespace_packages(include=["gpu_prep", "gpu_prep.*"]), *unlinked],
    package_dir=unlinked,
)
