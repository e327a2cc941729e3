"""A task in the metadata of a bundle, or of a graph that has been through --embed."""

from __future__ import annotations

from typing import Any, Dict, List, Mapping, Optional, Sequence

import msgspec

from jedic import migrations
from jedic.apps.tasks.app_options import typed
from jedic.apps.tasks.embedded import Embedding
from jedic.apps.tasks.evidence import Evidence, Signature
from jedic.apps.tasks.families import FAMILIES
from jedic.apps.tasks.preprocessing import Preprocessing
from jedic.apps.tasks.task import Decoder, Outputs, Task
from jedic.bundle.manifest import TASK, Manifest, TensorSpec
from jedic.errors import InputError


class _Stored(msgspec.Struct):
    name: str
    options: Dict[str, Any] = {}  # without the normalization, if that is not settled
    names: List[str] = []
    facts: Evidence = msgspec.field(default_factory=Evidence)
    basis: str = ""
    embedding: Optional[Embedding] = None


def with_task(metadata: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """Return metadata that holds the task, as plain JSON values."""
    evidence, names = task.model.evidence, [*task.names]
    stored = _Stored(task.name, task.settled_options, names, evidence, task.basis, task.embedding)
    plain = msgspec.json.decode(msgspec.json.encode(stored))
    return {**metadata, TASK: None if task.name == "tensors" else plain}


def task_of(manifest: Manifest) -> Task:
    return read_task(manifest.metadata, manifest.inputs, manifest.outputs)


def read_task(
    metadata: Mapping[str, Any],
    inputs: Sequence[TensorSpec] = (),
    outputs: Sequence[TensorSpec] = (),
) -> Task:
    """It imports no user's code. An embedded task knows its model's inputs and outputs itself."""
    stored = _read(metadata)
    if stored.embedding is not None:
        inputs, outputs = stored.embedding.inputs, stored.embedding.outputs
    model = Signature(inputs, outputs, stored.facts)
    options = migrations.application_options(stored.name, stored.options)
    takes_images = "decode" in options
    decoder: Decoder = Outputs()
    if family := FAMILIES.get(stored.name):  # which knows any option that is newer than the bundle
        decoder = typed(family.recognise(model)[0].decoder, options)
    shared = {*decoder.__struct_fields__, *Preprocessing.__struct_fields__ * takes_images}
    return Task(
        name=stored.name,
        model=model,
        preprocessing=typed(Preprocessing(), options) if takes_images else None,
        decoder=decoder,
        own_options={key: value for key, value in options.items() if key not in shared},
        is_built_in=family is not None,
        is_settled="scale" in options or not takes_images,
        basis=stored.basis,
        names=tuple(stored.names),
        embedding=stored.embedding,
    )


def embedding_in(metadata: Mapping[str, Any]) -> Embedding | None:
    return _read(metadata).embedding


def _read(metadata: Mapping[str, Any]) -> _Stored:
    try:
        return msgspec.convert(metadata.get(TASK) or {"name": "tensors"}, _Stored)
    except msgspec.ValidationError as error:
        raise InputError(
            f"the bundle's application settings are damaged: {error}.", "Compile the model again."
        ) from None
