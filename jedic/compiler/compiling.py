"""`compile` and `convert`: from what the user named to what is left on disk."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Iterable

from jedic.bundle.draft import Draft
from jedic.bundle.manifest import RECIPE, Manifest
from jedic.bundle.reader import Bundle, files_of
from jedic.compiler.build.building import build_plans
from jedic.compiler.compilation import Pass
from jedic.compiler.opening import choose_target, open_compilation, source_graph
from jedic.compiler.passes import PASSES
from jedic.compiler.provenance import model_sha256, provenance, settled_recipe
from jedic.compiler.recipe_files import read_options, recipe_text
from jedic.errors import InputError
from jedic.files import StrPath, sha256
from jedic.ir import Graph
from jedic.ir.digests import architecture_digest
from jedic.ir.wire import refuse_foreign_model
from jedic.models import Model, model_files, model_name
from jedic.options import AUTO, Options
from jedic.overwriting import refuse_overwriting
from jedic.passes import embed, simplify

_log = logging.getLogger(__name__)


def compile(model: Model, *, passes: Iterable[Pass] = PASSES, **options: Any) -> Bundle:
    """Compile a file, `zoo:NAME` or a graph into a bundle. A graph is left as it was.

    Every option of `jedic compile` is a keyword: `--input-shape` is `input_shape`, `-o` is
    `output`, and `--no-verify` is `verify=False`.
    """
    return compile_with(model, read_options(options), passes)


def compile_with(model: Model, options: Options, passes: Iterable[Pass] = PASSES) -> Bundle:
    with Draft(options.output or f"{model_name(model)}.jedic") as draft:
        refuse_losing(model, draft, options)
        manifest = _write_stages(model, options, list(passes), draft)
        build_plans(draft, manifest, options)  # with the graphs gone, as it needs the memory
        return draft.commit(manifest)


def refuse_losing(model: Model, draft: Draft, options: Options) -> None:
    """A model may be a stage of the bundle that is to be replaced, or an earlier dump."""
    dumps = Path(options.dump_passes).glob("[0-9][0-9]-*.onnx") if options.dump_passes else ()
    for replaced in (*dumps, *(files_of(draft.previous) if draft.previous else ())):
        refuse_overwriting(replaced, model_files(model, options.weights))
    if draft.previous and draft.previous.has_edited_recipe:
        edited = draft.previous.path / RECIPE
        if options.recipe is None or sha256(Path(options.recipe)) != sha256(edited):
            raise InputError(
                f"{edited} has been edited, and would be replaced.",
                "Compile by it with --recipe, or move it away.",
            )


def _write_stages(model: Model, options: Options, passes: list[Pass], draft: Draft) -> Manifest:
    with open_compilation(model, choose_target(options), options, passes, draft) as c:
        architecture = architecture_digest(c.graph)
        model_hash = model_sha256(model, options.weights, c.graph)
        if (manifest := c.run().manifest) is None or not c.is_written:
            raise InputError("these passes write no bundle.", "End them as jedic.PASSES ends.")
    draft.file(RECIPE).write_text(recipe_text(settled_recipe(c, model), architecture), "utf-8")
    manifest.provenance = provenance(c, model_hash, sha256(draft.file(RECIPE)))
    for warning in c.report.warnings:
        _log.warning("%s", warning)
    return manifest


def convert(model: Model, output: StrPath, **options: Any) -> Graph:
    """Save a model as simplified ONNX, and return that graph."""
    settings = read_options(options)
    if settings.batch == AUTO:
        raise InputError("only compile can choose the batch.", "Give a number, like --batch 8.")
    names = [settings.names] if isinstance(settings.names, (str, Path)) else []
    refuse_overwriting(output, [*model_files(model, settings.weights), *names])
    refuse_foreign_model(Path(output))
    graph = source_graph(model, settings)
    simplify(graph)
    of_task = {key: getattr(settings, key) for key in ("app", "preprocess", "app_options", "names")}
    if settings.embed:
        embed(graph, frame_size=settings.frame_size, top_k=settings.top_k, **of_task)
    elif any(of_task.values()):
        raise InputError(
            "a converted model has an application only if it is embedded.", "Add: --embed"
        )
    graph.save(output)
    return graph
