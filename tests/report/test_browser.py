"""Work the page in Chromium, as a user does."""

import shutil

import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.passes.int8.dequantizing import dequantize
from tests.report.pages import HOSTILE, hostile_model

pytestmark = [pytest.mark.slow, pytest.mark.browser]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page with no network. No script may fail, and nothing else may be asked for."""
    context = browser.new_context(offline=True, viewport={"width": 1440, "height": 900})
    page, faults = context.new_page(), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda x: x.url.startswith(("file:", "data:")) or faults.append(x.url))

    def go(name="page.html"):
        page.goto((tmp_path / name).as_uri())
        return page

    yield go
    context.close()
    assert faults == []


def column(page, heading):
    headings = page.locator("#table th").all_inner_texts()
    place = headings.index(heading) + 1
    return page.locator(f"#table tbody td:nth-child({place})").all_text_contents()


def colours(page):
    return page.eval_on_selector_all(".node rect", "xs => xs.map(x => x.getAttribute('fill'))")


def work(page, operator):
    """Search, sort, fold, click and colour."""
    count, folded = len(column(page, "layer")), page.locator(".node").count()
    assert page.locator("h1").bounding_box()["y"] < 50
    assert folded < 0.7 * count
    assert page.locator("#plots svg").count() >= 2
    for plot in page.locator("#plots svg").all():
        assert plot.locator(".tick").count() >= 5

    page.locator(".node.fold").first.click()
    assert page.locator(".node").count() > folded
    page.locator(".bracket").first.click()
    assert page.locator(".node").count() == folded
    page.get_by_text("Unfold all").click()
    boxes = page.eval_on_selector_all(
        ".node rect", "xs => xs.map(x => x.getBoundingClientRect()).map(r => [r.y, r.x, r.width])"
    )
    assert len(boxes) == count
    boxes.sort()
    assert not [a for a, b in zip(boxes, boxes[1:]) if a[0] == b[0] and a[1] + a[2] > b[1]]
    page.get_by_text("Fold all", exact=True).click()

    page.get_by_role("button", name="est. ms").click()
    times = [float(text or 0) for text in column(page, "est. ms")]
    assert times == sorted(times, reverse=True) != times[::-1]
    page.get_by_role("button", name="est. ms").click()
    assert [float(text or 0) for text in column(page, "est. ms")] == times[::-1]

    page.fill("#search", operator.lower())
    found = column(page, "layer")
    assert 0 < len(found) < count
    assert page.inner_text("#matches") == f"{len(found)} of {count}"
    page.locator("#table tbody tr").last.click()
    details = page.inner_text("#details")
    assert details.startswith(f"Layer {found[-1]}:")
    assert all(text in details for text in (operator, "Reads", "Writes", "Why it is here"))
    assert page.locator(".node.selected .title").text_content().startswith(f"{found[-1]} ")
    page.fill("#search", "")

    before = colours(page)
    page.select_option("#colour", "estimated_ms")
    assert len(set(colours(page))) > 4 > len(set(before))


def test_yolov4(cli, visit):
    cli("inspect", "zoo:yolov4", "--split", "dla:gpu@layer120", "--html", "page.html")
    work(page := visit(), "MaxPool")
    assert page.inner_text("h1") == "yolov4 for target orin: --split dla0:gpu@layer120"
    page.locator(".cut text").click()
    assert page.inner_text("#details code") == "--split dla0:gpu@layer120"
    page.locator("figure", has_text="cross a cut").locator("svg").click(position={"x": 56, "y": 50})
    assert page.inner_text("#details code") == "--split dla0:gpu@layer0"


def test_an_int8_yolov8n(cli, visit, data):
    dequantize(graph := jedic.load(data / "modern/yolov8n_dynamic_int8.onnx"))
    given = {"precision": "int8", "calibration": data / "photos", "exact": True, "max_loss": 1}
    jedic.compile(graph, split="dla:gpu@layer129", output="x.jedic", **given)
    cli("inspect", "x.jedic", "--html", "page.html")
    work(page := visit(), "Concat")
    for colouring in ("precision", "sensitivity"):
        page.select_option("#colour", colouring)
        assert len(set(colours(page))) > 1
    page.fill("#search", "fp16 conv")
    page.press("#search", "Enter")
    assert "Kept in FP16: output head" in page.inner_text("#details")


@pytest.mark.network
def test_a_vit(cli, visit, tmp_path):
    pytest.importorskip("transformers")
    from benchmarks import hub

    name = "google/vit-base-patch16-224"
    model = hub.export(name, hub.from_the_hub(name)[0], (224, 224), tmp_path, "dynamo")
    cli("inspect", model, "--html", "page.html")
    work(page := visit(), "Softmax")
    page.get_by_text("Fold all", exact=True).click()
    assert page.locator(".fold .title").text_content().startswith("+ 12 \u00d7 block")


def test_all_of_it_works_by_keyboard(cli, visit):
    cli("inspect", "zoo:yolov4-tiny", "--html", "page.html")
    page = visit()

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.inner_text("#details").splitlines()[0]

    assert press("/", "3", "0", "Enter") == "Layer 30: yolo"
    press("Escape", *["Tab"] * 4)
    assert page.evaluate("document.activeElement.id") == "graph"
    assert press("Home", "ArrowDown") in ("Layer 1: convolutional", "Cut after layer 0")
    while not press("ArrowDown").startswith("Layers"):
        pass
    closed = page.locator(".node").count()
    press("Enter")
    assert page.locator(".node").count() > closed
    press("ArrowLeft")
    assert page.locator(".node").count() == closed
    while not press("ArrowDown").startswith("Cut"):
        pass
    assert page.inner_text("#details code").startswith("--split dla:gpu@layer")
    assert press("Tab", "End") == "Layer 37: yolo"
    assert press("Tab", "Enter", "Home") == "Layer 37: yolo"  # the first column, sorted anew


def test_a_name_full_of_markup_stays_text(cli, visit, tmp_path):
    cli("inspect", model := hostile_model(tmp_path), "--html", "page.html")
    page = visit()
    page.fill("#search", "<img src=x")
    page.locator("#table tbody tr").last.click()
    assert page.title() == model.name
    assert HOSTILE in column(page, "name")
    assert page.inner_text("#details").count(HOSTILE) == 2
    assert page.locator("img, b").count() == 0


def test_a_comparison_opens_on_the_layer_and_the_pictures(visit, tmp_path):
    from benchmarks.comparing import with_fault

    write_dataset(tmp_path / "pictures", 3, seed=0)
    graph = jedic.load("zoo:shapes")
    found = jedic.compare(graph, with_fault(graph, 4, 0.5), tmp_path / "pictures")
    (tmp_path / "notebook.html").write_text(found._repr_html_())
    frame = visit("notebook.html").frame_locator("iframe")
    assert frame.locator("#details h2").inner_text() == "Layer 4: convolutional"
    assert frame.locator("#colour").input_value() == "snr_db"
    assert frame.locator("img").evaluate_all("xs => xs.map(x => x.naturalWidth > 0)") == [True] * 6
