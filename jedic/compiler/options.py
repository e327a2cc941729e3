"""Everything that can be asked of `compile`, and the values that follow from it."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

from jedic import limits
from jedic.errors import InputError, suggest
from jedic.files import StrPath
from jedic.limits import whole_number
from jedic.mapping import (
    Mapping,
    Split,
    kind_of,
    parse_split,
    read_mapping,
    stage_flags,
    stage_values,
)
from jedic.passes.embed.options import EmbedOptions
from jedic.passes.int8.options import Int8Options
from jedic.passes.partition.pins import LayerSettings
from jedic.runtime.machine import this_target
from jedic.runtime.registry import known_backend
from jedic.search.costs import Ring
from jedic.search.profiles import read_studies
from jedic.targets import TARGETS, Dla, Target, find_target

AUTO = "auto"

_LARGEST = {"batch": limits.BATCH, "buffers": limits.BUFFERS, "workspace": limits.WORKSPACE_MIB}

_log = logging.getLogger(__name__)

if TYPE_CHECKING:
    _StageKeywords = Int8Options
else:  # each holds one value for all stages, or one for each
    _keywords = [(flag.keyword, Any, None) for flag in stage_flags().values()]
    _StageKeywords = make_dataclass("_StageKeywords", _keywords, bases=(Int8Options,), frozen=True)


@dataclass(frozen=True)
class Options(_StageKeywords):
    """The options of `jedic compile`, under the same names. docs/cli.md describes each."""

    output: StrPath | None = None
    # The model
    weights: StrPath | None = None
    input_shape: Any = None
    batch: int | None = None
    classes: int | None = None
    app: str | None = None
    app_options: dict[str, Any] | None = None
    names: StrPath | Sequence[str] | None = None
    # Its pre- and post-processing. Each of the last two implies the first.
    embed: bool = False
    frame_size: str | tuple[int, int] | None = None
    top_k: int | None = None
    # The mapping
    target: str | None = None
    split: Split | Mapping | str | None = None  # of texts, only "auto" stays one
    buffers: int | None = None
    pin: LayerSettings = None
    layer_precision: LayerSettings = None
    strict: bool = False
    max_loadables: int | None = None
    max_latency: float | None = None
    profile: StrPath | None = None
    # The build
    backend: str | None = None
    workspace: int | None = None
    timing_cache: StrPath | None = None
    # Checks
    verify: bool = True
    dump_passes: StrPath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.split, str):
            is_auto = self.split.strip().lower() == AUTO
            object.__setattr__(self, "split", AUTO if is_auto else parse_split(self.split))
        if self.any_precision and self.split is None:
            object.__setattr__(self, "split", AUTO)
        if any(self.embedding):
            object.__setattr__(self, "embed", True)
        if self.backend is not None and self.target == "cpu":  # no build would look it up
            known_backend(self.backend)
        for name, largest in _LARGEST.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(f"--{name}", value, 1, largest))
        for flag in stage_flags().values():  # now, as loading a model may already run it
            for value in filter(None, stage_values(self.per_stage[flag.keyword])):
                flag.read(flag.name, value)
        if self.max_latency is not None and not self.max_latency > 0:
            raise InputError(
                f"--max-latency cannot be {self.max_latency}.", "Give milliseconds, like 33."
            )

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            raise TypeError(f"unexpected keyword argument {name!r}. {suggest(name, known)}".strip())
        return cls(**keywords)

    @property
    def per_stage(self) -> dict[str, Any]:
        given = {flag.keyword: getattr(self, flag.keyword) for flag in stage_flags().values()}
        return {**given, "precision": None} if self.any_precision else given

    @property
    def any_precision(self) -> bool:
        return str(vars(self)["precision"]).strip().lower() == AUTO

    @property
    def embedding(self) -> EmbedOptions:
        return EmbedOptions.of(self.frame_size, self.top_k)

    @property
    def ring(self) -> Ring:
        return Ring(self.buffers, self.max_latency or math.inf)

    def choose_target(self) -> Target:
        """The default is a profile's board, or this machine, or an Orin if this lacks a device."""
        if self.target is not None:
            return find_target(self.target)
        if self.profile is not None and (studies := read_studies(Path(self.profile))):
            return find_target(studies[-1].target)
        here, split = this_target(), self.split
        split = split.split if isinstance(split, Mapping) else split
        named = split.devices if isinstance(split, Split) else [["dla"]] if split else []
        wanted = {kind_of(device) for stage in named for device in stage}
        lacking = sorted(wanted - set(map(kind_of, here.devices)))
        if here.jetson or not lacking:
            return here
        _log.info(
            "this machine has no %s, so the target is orin. Choose another with --target.",
            " or ".join(kind.upper() for kind in lacking),
        )
        return TARGETS["orin"]

    def choose_mapping(self, target: Target, *, int8: bool = False) -> Mapping:
        """Without a split, or until one is found, the target's main device runs it all."""
        split = self.split if isinstance(self.split, (Split, Mapping)) else None
        for flag in stage_flags().values() if self.split == AUTO else ():
            if len(stage_values(getattr(self, flag.keyword))) > 1:
                raise InputError(
                    f"{flag.name} gives a value for each stage, but the stages are still to be "
                    "chosen.",
                    "Give one value for all, or name the stages with --split.",
                )
        int8 = int8 or self.any_precision
        return read_mapping(split or Split([target.devices[:1]]), target, self.per_stage, int8=int8)

    def choose_dla(self, target: Target) -> Dla | None:
        """Return the DLA with only as much room as --max-loadables leaves."""
        if target.dla is None or self.max_loadables is None:
            return target.dla
        room = whole_number("--max-loadables", self.max_loadables, 1, target.dla.loadables_per_core)
        return replace(target.dla, loadables_per_core=room)
