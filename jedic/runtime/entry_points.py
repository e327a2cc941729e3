"""Find what installed packages offer to jedic."""

from __future__ import annotations


def installed(group: str) -> dict[str, str]:
    """Return the `module:Class` of each entry point in a group by its name, importing none."""
    from importlib.metadata import distributions  # slow to import, and seldom needed

    points = (point for package in distributions() for point in package.entry_points)
    return {point.name: point.value for point in points if point.group == group}
