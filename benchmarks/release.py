"""The last release, from the git history, to measure against."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

RELEASE = "d4479bf"
CHECKOUT = Path(__file__).parents[1]


def unpack_release(scratch: Path) -> Path | None:
    """Return a folder that holds its package, or None if this checkout has no such commit."""
    archive = scratch / "release.tar"
    command = ["git", "-C", str(CHECKOUT), "archive", "-o", str(archive), RELEASE, "jedic"]
    if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode:
        return None
    shutil.unpack_archive(archive, scratch / "release")
    return scratch / "release"
