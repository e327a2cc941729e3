"""Applications for models that exist only as shapes."""

import json

import numpy as np

from jedic.apps import Image
from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.scorecard import Scorecard
from jedic.apps.tasks.class_names import exported_names
from jedic.apps.tasks.evidence import Evidence, Signature
from jedic.apps.tasks.registry import TaskRequest, choose_task, open_application
from jedic.apps.tasks.storing import with_task
from jedic.bundle.manifest import Manifest, TensorSpec


def specs(tensors):
    """`tensors` maps names to shapes, or to arrays."""
    return [
        TensorSpec(name, str(getattr(x, "dtype", "float32")), tuple(getattr(x, "shape", x)))
        for name, x in tensors.items()
    ]


def task_for(outputs, image=(1, 3, 64, 64), metadata=(), properties=(), **request):
    """`image` may also be a dict of all inputs."""
    inputs = specs(image if isinstance(image, dict) else {"input": image})
    model = Signature(
        inputs, specs(outputs), Evidence.of_metadata(dict(metadata), dict(properties))
    )
    return choose_task(
        model, exported_names(dict(properties).get("names", "")), TaskRequest(**request)
    )


def manifest_of(metadata, inputs, outputs):
    """All that an application needs of a bundle, as it comes back from JSON."""
    metadata = json.loads(json.dumps(metadata))
    edges = {"inputs": inputs, "outputs": outputs}
    return Manifest(model="", target="", batch=1, stages=[], metadata=metadata, **edges)


def opened(task, *, scoring=False, **request):
    manifest = manifest_of(with_task({}, task), task.model.inputs, task.model.all_outputs)
    return open_application(manifest, TaskRequest(**request), scoring=scoring)


def application(outputs, app=None, *, image=(1, 3, 64, 64), metadata=(), names=None, **options):
    """Choose a task and open it again, as `compile` and `run` do."""
    return opened(task_for(outputs, image, metadata, app=app, names=names, options=options))


def preprocessed(app, pixels):
    tensor = app.model.inputs[0]
    inputs = {tensor.name: np.full(tensor.shape, 99, tensor.dtype)}
    return app.preprocess(Image.of(pixels), inputs), inputs[tensor.name]


def result(app, outputs, width=128, height=64):
    """Return what `app` makes of `outputs`, for an image of this size."""
    placement, _ = preprocessed(app, np.zeros((height, width, 3), np.uint8))
    return app.postprocess(placement, outputs)


def floats(values):
    return np.array(values, np.float32)


def assert_found(found, *expected):
    """Each expected row is left, top, right, bottom, score and class."""
    rows = np.column_stack([found.boxes, found.scores, found.classes])
    np.testing.assert_allclose(rows, np.reshape(expected, (-1, 6)), atol=1e-3)


def scores(scorer, files, results):
    scorer.check(files)
    for file, each in zip(files, results):
        scorer.write(scorer.mark(file, each))
    return scorer.scores()


def agreement(reference, results):
    card = Scorecard()
    for expected, found in zip(reference, results):
        card.add(as_truth(expected)(found))
    return card.scores()
