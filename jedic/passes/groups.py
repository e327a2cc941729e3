"""Disjoint sets of names."""

from __future__ import annotations


class Groups:
    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find(self, name: str) -> str:
        """Return the name that stands for the group of `name`."""
        root = name
        while root in self._parents:
            root = self._parents[root]
        while name != root:
            self._parents[name], name = root, self._parents[name]
        return root

    def merge(self, *names: str) -> None:
        roots = [self.find(name) for name in names]
        self._parents.update({root: roots[-1] for root in roots if root != roots[-1]})
