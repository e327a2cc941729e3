"""How a graph or a bundle shows itself in a notebook: as its page, in a frame of its own."""

from __future__ import annotations

from html import escape

from jedic.bundle.reader import Bundle
from jedic.ir import Graph
from jedic.report.inspection import inspect_any
from jedic.report.page import bundle_page, model_page


def of_graph(graph: Graph) -> str:
    return framed(model_page(inspect_any(graph)))


def of_bundle(bundle: Bundle) -> str:
    return framed(bundle_page(bundle))


def framed(page: str) -> str:
    """The sandbox keeps the page and the notebook out of each other's reach."""
    style = "width: 100%; height: 720px; border: 1px solid #c9cfd9"
    attributes = f'title="jedic" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{escape(page)}"></iframe>'
