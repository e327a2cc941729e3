"""Read a page without a browser."""

import json
from html.parser import HTMLParser

from tests.graphs import chain, save

HOSTILE = '"></script><script>document.title="broken"</script><img src=x onerror=alert(1)><!--'


def hostile_model(folder):
    model = chain("Conv", "Mish", "Conv", "Erf", "Conv")
    model.graph.node[4].name = model.graph.node[3].output[0] = model.graph.node[4].input[0] = (
        HOSTILE
    )
    return save(model, folder / "<b>&.onnx")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self.texts.append("")

    def handle_data(self, data):
        self.texts[-1:] = [self.texts[-1] + data] if self.texts else []

    @property
    def data(self):
        (place,) = (n for n, (_, attrs) in enumerate(self.tags) if attrs.get("id") == "data")
        return json.loads(self.texts[place])


def data_of(path):
    return Page(path.read_text(encoding="utf-8")).data
