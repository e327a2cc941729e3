"""JetPack 6's Python and the aarch64 wheels that it resolves to, under qemu.

A file under qemu's root hides the host's file of the same path, which makes a mock board.
"""

import os
import shlex
import subprocess

from tests.doubles.machines import MODULES
from tests.judges.installing import CHECKOUT, installed

CORES = 12
POWER_MODES = {12: (0, "MAXN"), 8: (2, "MODE_30W")}  # an AGX Orin's, by the cores that are on

# Debian 12's, since a later qemu makes up a /proc/cpuinfo of its own. With package lists of our
# own this needs no root, and a source that cannot be reached matters only if it has these two.
_UNPACK_QEMU = """set -e; mkdir -p "$1/lists/partial"; cd "$1"
apt() { apt-get -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o Acquire::Retries=1 "$@"; }
apt update || true
apt download qemu-user-static libc6-arm64-cross
dpkg -x libc6*.deb .
dpkg --fsys-tarfile qemu*.deb | tar x ./usr/bin/qemu-aarch64-static
rm -r lists *.deb"""


def install():
    tools = installed(
        "arm",
        _installation,
        [(CHECKOUT / name).read_text() for name in ("pyproject.toml", "constraints.txt")],
    )
    subprocess.run([tools / "x86/bin/python", "-m", "compileall", "-q", CHECKOUT / "jedic"])
    return tools


def _installation(folder):
    create = ["micromamba", "create", "-y", "--override-channels", "-c", "conda-forge", "-p"]
    uv = [folder / "x86/bin/uv", "pip", "install", "--python", folder / "x86/bin/python"]
    return [
        ["sh", "-c", _UNPACK_QEMU, "sh", folder / "debian"],
        [*create, folder / "python", "--platform", "linux-aarch64", "python=3.10", "libstdcxx"],
        [*create, folder / "x86", "uv", "python=3.10"],  # for bytecode, which qemu writes slowly
        # As docs/jetson.md says. OpenCV's wheel comes too, in the place of JetPack's.
        [
            *(*uv, "--target", folder / "site", "--python-platform", "aarch64-manylinux_2_35"),
            *("--only-binary", ":all:", "--compile-bytecode", "-r", CHECKOUT / "pyproject.toml"),
            *("numpy<2", "cuda-bindings==12.*", "-c", CHECKOUT / "constraints.txt"),
        ],
    ]


class Machine:
    """Twelve Cortex-A78AE cores, of which `online` are switched on."""

    def __init__(self, tools, folder, *, online, jetson):
        self._tools, self._folder, root = tools, folder, folder / "root"
        (root / "usr").mkdir(parents=True)
        (root / "lib").symlink_to(tools / "debian/usr/aarch64-linux-gnu/lib")
        (root / "usr/lib").symlink_to(tools / "python/lib")  # for libstdc++
        for path, text in {**_processor(online), **(_orin(online) if jetson else {})}.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(f"{text}\n")
        # The script is also its `sys.executable`, so a child process is emulated too.
        self._python = folder / "python"
        qemu = [tools / "debian/usr/bin/qemu-aarch64-static", "-L", root, "-cpu", "cortex-a76"]
        qemu += ["-r", "5.15.148-tegra", "-0", self._python, tools / "python/bin/python3.10"]
        self._python.write_text(f'#!/bin/sh\nulimit -c 0\nexec {shlex.join(map(str, qemu))} "$@"\n')
        self._python.chmod(0o755)

    def python(self, *arguments, status=0):
        """Return what it printed."""
        environment = {
            **os.environ,
            "PYTHONHOME": str(self._tools / "python"),
            "PYTHONPATH": os.pathsep.join([str(self._tools / "site"), str(CHECKOUT)]),
            "PYTHONNOUSERSITE": "1",
            "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin
        }
        done = subprocess.run(
            [self._python, *map(str, arguments)],
            env=environment,
            cwd=self._folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return " ".join(done.stdout.split())

    def jedic(self, *arguments, status=0):
        return self.python("-m", "jedic", *arguments, status=status)


def _processor(online):
    cpu, every = "sys/devices/system/cpu", f"0-{CORES - 1}"
    entry = (
        "processor\t: {}\nFeatures\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp "
        "asimdrdm lrcpc dcpop asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        "CPU variant\t: 0x0\nCPU part\t: 0xd42\nCPU revision\t: 1\n"
    )
    files = {
        "proc/cpuinfo": "\n".join(map(entry.format, range(online))),
        f"{cpu}/possible": every,
        f"{cpu}/present": every,
        f"{cpu}/online": f"0-{online - 1}",
        f"{cpu}/kernel_max": 255,
    }
    for core in range(CORES):
        own = {
            "online": int(core < online),
            "cpufreq/cpuinfo_min_freq": 115200,
            "cpufreq/cpuinfo_max_freq": 2201600,
        }
        if core < online:
            cluster = f"{core // 4 * 4}-{core // 4 * 4 + 3}"
            own.update(
                {
                    "topology/core_id": core % 4,
                    "topology/physical_package_id": core // 4,
                    "topology/core_siblings_list": cluster,
                    "topology/package_cpus_list": cluster,
                    "topology/cluster_cpus_list": cluster,
                    "topology/thread_siblings_list": core,
                    "topology/core_cpus_list": core,
                }
            )
        files.update({f"{cpu}/cpu{core}/{path}": value for path, value in own.items()})
    return files


def _orin(online):
    modes = (f"< POWER_MODEL ID={number} NAME={name} >" for number, name in POWER_MODES.values())
    return {
        "proc/device-tree/compatible": MODULES["orin"],
        "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1",
        "etc/nvpmodel.conf": "\n".join(modes),
        "var/lib/nvpmodel/status": f"pmode:{POWER_MODES[online][0]:04}",
    }
