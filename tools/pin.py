"""Write constraints.txt: the newest wheels that pyproject.toml allows, for each Python and JetPack.

    make constraints

Run `.ci/run` before you commit the result.
"""

from __future__ import annotations

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADER = """\
# The versions that the Makefile installs. `make constraints` writes this file.
# On Arm, NumPy, OpenCV, TensorRT and the CUDA bindings are left to JetPack.
"""

_PYTHONS = ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14")
_GLIBC_OF_JETPACK = {"3.8": "2_31", "3.10": "2_35", "3.12": "2_39"}  # by its Python
_OF_JETPACK = ("numpy", "opencv-python-headless")


def resolve(python: str, platform: str, *more: str) -> list[str]:
    command = [sys.executable, "-m", "uv", "pip", "compile", "-q", "--no-header", "--no-annotate"]
    command += ["--python-version", python, "--python-platform", platform, "--only-binary", ":all:"]
    wanted = "\n".join(["pip", *more])
    command += ["--extra", "test", "--extra", "lint", "pyproject.toml", "-"]
    return subprocess.check_output(command, input=wanted, text=True, cwd=ROOT).split()


def main() -> None:
    users: dict[tuple[str, str], list[str]] = defaultdict(list)  # Pythons, by pin and machine
    for python in _PYTHONS:
        for pin in resolve(python, "x86_64-manylinux_2_31"):
            users[pin, "x86_64"].append(python)
    for python, glibc in _GLIBC_OF_JETPACK.items():
        for pin in resolve(python, f"aarch64-manylinux_{glibc}", "numpy<2"):
            if pin.partition("==")[0] not in _OF_JETPACK:
                users[pin, "aarch64"].append(python)
    lines = [
        f'{pin}; platform_machine == "{machine}" and python_version in "{" ".join(pythons)}"\n'
        for (pin, machine), pythons in sorted(users.items(), key=lambda x: (x[0][1], x[0][0]))
    ]
    (ROOT / "constraints.txt").write_text(HEADER + "".join(lines))


if __name__ == "__main__":
    main()
