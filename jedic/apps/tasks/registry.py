"""Give a model its task when it is compiled, and open a bundle's task as an application."""

from __future__ import annotations

import dataclasses
import logging
import shlex
from typing import Any, Mapping, NamedTuple, Sequence

from msgspec.structs import replace

from jedic.apps.tasks import settling
from jedic.apps.tasks.app_options import canonical, like_defaults, typed
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.class_names import coco_names, read_names
from jedic.apps.tasks.evidence import Signature
from jedic.apps.tasks.families import (
    FAMILIES,
    NEUTRAL,
    Match,
    evident_matches,
    flags_for,
    full_name,
    match_of,
    matches_of,
)
from jedic.apps.tasks.preprocessing import NORMALIZATION, Preprocessing
from jedic.apps.tasks.settling import Preprocess, Provided
from jedic.apps.tasks.storing import task_of
from jedic.apps.tasks.task import BoxTable, Outputs, Task
from jedic.bundle.manifest import Manifest
from jedic.errors import InputError, listed
from jedic.files import StrPath

SCORING_THRESHOLD = 0.005  # AP is the area under a curve that runs down to unlikely boxes

_log = logging.getLogger(__name__)


class TaskRequest(NamedTuple):
    """What the user says of a model, with --app, --preprocess, --app-option and --names."""

    app: str | None = None
    preprocess: Preprocess = None
    options: Mapping[str, Any] | None = None
    names: StrPath | Sequence[str] | None = None

    @property
    def keys(self) -> set[str]:
        return {key.strip().lower().replace("-", "_") for key in self.options or ()}

    @property
    def has_normalization(self) -> bool:
        return bool(self.preprocess or self.keys.intersection(NORMALIZATION))


EMPTY_REQUEST = TaskRequest()


def choose_task(model: Signature, carried_names: Sequence[str], request: TaskRequest) -> Task:
    """Return the task of a model that is being compiled, whose file has these class names."""
    if configuration := settling.named_file(request.preprocess):
        model = dataclasses.replace(model, configuration=configuration)
    match = _confirmed(model, request) if request.app else _recognised(model, request)
    app = _opened(match, _task(match, request))
    if match.name == "tensors":
        if request.names is not None:
            raise InputError("bare tensors have no class names.", "Name an application with --app.")
        return app.task
    if not request.app:
        _announce(app.task)
    if isinstance(app.decoder, BoxTable):
        read = match.model.outputs[: len(app.decoder.parts)]
        if unread := [tensor.name for tensor in model.all_outputs if tensor not in read]:
            _log.info("detections leave out %s, which only a Pipeline gives.", listed(unread))
    if (names := request.names) is None:
        is_told = (
            model.configuration and settling.heeds_configuration(match) and app.kind != "other"
        )
        carried = carried_names or (
            model.configuration.names if model.configuration and is_told else []
        )
        names = carried if app.classes in (0, len(carried)) else []
        if carried and not names and isinstance(app.decoder, BoxTable):
            _log.warning(
                "the model names %s, but its outputs are read as %d classes. If other columns are "
                "among the scores, say which with --app-option columns=...; else give --names.",
                listed(carried, 3),
                app.classes,
            )
    return replace(app.task, names=_fitting_names(app, names))


def open_application(
    manifest: Manifest, request: TaskRequest = EMPTY_REQUEST, *, scoring: bool = False
) -> Application:
    """Open a bundle's application, or `request.app` in its place, with the rest laid over it.

    A class that only the bundle names is never imported: it may be a stranger's.
    """
    stored = task_of(manifest)
    is_bare = stored.name == "tensors" and request.has_normalization
    name = full_name(request.app or ("features" if is_bare else stored.name))
    if not request.app and ":" in name:
        raise InputError(
            f"this bundle's application is the Python class {name}, which needs your permission.",
            f"If you trust that code, add: --app {shlex.quote(name)}",
        )
    # The same class may have moved, as from a laptop to the board.
    if name.rpartition(":")[2] == stored.name.rpartition(":")[2]:
        match = matches_of(name, stored.model)[0]
        task = replace(_task(match, request, stored), embedding=stored.embedding)
    elif stored.embedding is None or name == "tensors":
        model = Signature(manifest.inputs, manifest.outputs, stored.model.evidence).without([])
        task = _in_place_of(stored, match := match_of(name, model, request.keys), request)
    else:
        raise _compiled_in(f"the application {stored.name}")
    for key in task.embedding.fixed if task.embedding else ():
        if task.options[key] != stored.options[key]:
            raise _compiled_in(f"the option {key}")
    if scoring and match.application.kind == "detection" and "threshold" not in request.keys:
        task = replace(task, decoder=typed(task.decoder, {"threshold": SCORING_THRESHOLD}))
    app, names = _opened(match, task), request.names
    if names is None:
        names = stored.names if app.classes in (0, len(stored.names)) else ()
    app.task = replace(task, names=_fitting_names(app, names))
    app.names = list(app.task.names)
    return app


def _in_place_of(stored: Task, match: Match, request: TaskRequest) -> Task:
    """Another application keeps the bundle's pre-processing, unless it knows its own."""
    task = _task(match, request)
    if not task.is_settled and stored.preprocessing is not None:
        task = _task(match, request, replace(stored, decoder=Outputs(), own_options={}))
    if task.preprocessing is not None and task.is_settled:
        _log.info(task.describe())
    return task


def _task(match: Match, request: TaskRequest, kept: Task | None = None) -> Task:
    """Lay over what is known of a model what a bundle has `kept`, and over that the request."""
    name, application, model, reading = match
    images = Preprocessing.__struct_fields__ if application.takes_images else ()
    shared = (*images, *reading.decoder.__struct_fields__)
    defaults = application.all_defaults()
    own = {key: value for key, value in defaults.items() if key not in shared}

    known = settling.known_of(match) if images else Provided(defaults)
    why_not = model.configuration.why_not() if model.configuration else settling.NOT_DESCRIBED
    if kept is not None:
        basis = (kept.basis or "as stored") if kept.is_settled else ""
        known, why_not = Provided({**known.options, **kept.settled_options}, basis), kept.basis
    is_habit = not known.basis and name in ("classify", "features")
    flagged, basis = settling.of_flag(
        request.preprocess, model, known.options if is_habit else None
    )
    known = known.under(Provided(canonical(flagged, images), basis))
    given = canonical(request.options or {}, [*shared, *own])
    known = known.under(Provided(given, "as given" * any(key in given for key in NORMALIZATION)))
    options, basis = known.under(settling.of_input_type(model)) if images else known
    return Task(
        name=name,
        model=model,
        preprocessing=typed(Preprocessing(), options) if images else None,
        decoder=typed(reading.decoder, options),
        own_options=like_defaults(own, options),
        is_built_in=name in FAMILIES,
        is_settled=bool(basis) or not images,
        basis=basis or why_not * bool(images),
    )


def _opened(match: Match, task: Task) -> Application:
    app = match.application(task)
    unfilled = len(task.model.inputs) - 1 - len(app.constant_inputs())
    if unfilled and task.is_built_in and app.takes_images:
        raise task.model.mismatch("a model whose only input is the image")
    return app


def _fits(match: Match) -> bool:
    """What only a configuration suggests must have its number of classes."""
    try:
        classes = _opened(match, _task(match, EMPTY_REQUEST)).classes
    except InputError:
        return False
    named = match.model.configuration.classes if match.model.configuration else 0
    return match.reading.is_evident or not (classes and named) or classes in (named, max(named, 2))


def _recognised(model: Signature, request: TaskRequest) -> Match:
    matches = evident_matches(model, _fits)
    if len(matches) == 1:
        return matches[0]
    if len({match.name for match in matches}) == 1 and request.options:
        return match_of(matches[0].name, matches[0].model, request.keys)
    if matches:
        _log.warning(
            "the outputs can be read in more than one way, so no application was chosen. Give %s.",
            flags_for(matches),
        )
    # The outputs mean nothing that we know, but it may be known how the model takes its images.
    told = settling.of_metadata(model).under(settling.of_configuration(model, model.configuration))
    if request.has_normalization and len(model.inputs) > 1:
        raise InputError(
            "no application fits this model, and an image fills only one of its inputs.",
            model.describe(),
            "Name an application with --app, or describe a detector with --app table.",
        )
    if model.configuration and not told.basis and not request.has_normalization:
        _log.warning("the pre-processing is unknown, as %s.", model.configuration.why_not())
    is_known = told.basis and not matches and len(model.inputs) == 1
    return match_of("features" if is_known or request.has_normalization else "tensors", model)


def _confirmed(model: Signature, request: TaskRequest) -> Match:
    """Refuse a choice that the model's metadata contradicts."""
    name = full_name(request.app or "")
    is_judged = model.evidence.task and name in FAMILIES and name not in NEUTRAL
    fitting = [match.name for match in evident_matches(model, _fits)] if is_judged else []
    if fitting and name not in fitting:
        raise InputError(
            f"--app {name} contradicts the model, whose metadata (task: {model.evidence.task}) and "
            f"outputs are those of {fitting[0]}.",
            "Leave --app out, or describe the outputs yourself with --app table.",
        )
    return match_of(name, model, request.keys)


def _announce(task: Task) -> None:
    if task.name == "features":
        _log.info("no application fits the outputs, so a run gives them as they are; see --app.")
    elif not task.model.evidence.darknet:
        _log.info(
            "the outputs look like those of the %s application%s; --app overrides that.",
            task.name,
            f" ({task.decoder.columns})" if isinstance(task.decoder, BoxTable) else "",
        )


def _fitting_names(app: Application, names: StrPath | Sequence[str]) -> tuple[str, ...]:
    given = read_names(names)
    if not given and app.kind == "detection":
        given = coco_names(app.classes)
    if app.kind == "classification" and (len(given), app.classes) == (1000, 1001):
        given.insert(0, "background")
    if (len(given), app.classes) == (80, 91):  # DETR's classes are COCO's ids
        given = coco_names(91, given)
    if given and app.classes not in (0, len(given)):
        where = "the list" if isinstance(names, (list, tuple)) else names
        raise InputError(
            f"{where} has {len(given)} names, but the model has {app.classes} classes.",
            "Give one name for each class, in the model's order.",
        )
    return tuple(given)


def _compiled_in(what: str) -> InputError:
    return InputError(
        f"{what} cannot be changed, as --embed has made it a part of the graph.",
        "Give the change to jedic compile, with the model as it was before --embed.",
    )
