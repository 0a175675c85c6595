"""The HTML report, in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest
import torch

import halfwatch
from models import Stack, big

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)


@pytest.fixture(autouse=True)
def chromium(missing):
    if CHROMIUM is None:
        missing("Chromium is not installed")


def evaluate(report, script, folder):
    """The value of a script that runs after the page's own; fails on any error in the page."""
    catch = "<script>const errors = []; onerror = (message) => errors.push(message);</script>"
    probe = f"""<script>
        const value = (() => {{ {script} }})();
        document.body.replaceChildren("RESULT" + JSON.stringify([value, errors]) + "END");
    </script>"""
    page = folder / "page.html"
    page.write_text(report.to_html().replace("<body>", "<body>" + catch) + probe)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--window-size=1280,900",
    ]
    dom = subprocess.run(
        [CHROMIUM, *flags, f"--user-data-dir={folder}/profile", "--dump-dom", page.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    value, errors = json.loads(html.unescape(re.search(r"<body>RESULT(.*?)END", dom)[1]))
    assert errors == []
    return value


def test_the_verdict_chart_tree_and_table(tmp_path):
    model = Stack().half()
    report = halfwatch.run(lambda: model(big()), model)[1]
    script = """
        const chart = $("chart");
        const pixels = chart.getContext("2d").getImageData(0, 0, chart.width, chart.height);
        const column = (n) => [...$("body").children].map((row) => row.children[n].textContent);
        $("filter").value = "layers.0.NORM"; $("filter").oninput();
        const filtered = column(1);
        $("head").children[0].click();
        return [$("verdict").textContent, $("remedy").textContent, $("tree").textContent, filtered,
                column(0), pixels.data.filter((byte) => byte).length];
    """
    verdict, remedy, tree, filtered, descending, inked = evaluate(report, script, tmp_path)
    assert "fp16 overflow in aten::pow" in verdict
    assert remedy.startswith("Fix: compute pow .. rsqrt in fp32, or use bf16;")
    assert "norm! overflow" in tree
    assert filtered[:2] == ["\u25c7 aten::pow", "\u25cb aten::mean"]
    assert descending == [
        str(op.index) for op in reversed(report.ops) if op.scope == "layers.0.norm"
    ]
    assert inked > 5000


def test_each_op_stands_against_its_own_limit_and_the_origin_at_its_true_value(tmp_path):
    x = torch.full((4,), 512.0).half()
    report = halfwatch.run(lambda: (x.float().pow(2), x * x))[1]
    script = """
        const pen = CanvasRenderingContext2D.prototype, dots = [], texts = {};
        pen.arc = (x, y) => dots.push(y);
        pen.fillText = (text, x, y) => (texts[text] = y);
        onresize();
        return [dots, texts];
    """
    (cast, wide_square, origin), texts = evaluate(report, script, tmp_path)
    assert cast == wide_square == texts["far below"] > texts["limit"]
    bit = (texts["\u22124 bits"] - texts["limit"]) / 4
    assert origin == pytest.approx(texts["limit"] - 2 * bit, abs=0.1)
    assert "origin: overflow in aten::mul (op 3): 262144, 4x the limit" in texts


def test_hostile_names_stay_text(tmp_path):
    name = "</script><!--<img src=x onerror=errors['push'](1)>&amp;/*DATA*/"
    with halfwatch.watch(label=name) as watch, halfwatch.Scope(name):
        big() * big()
    script = """
        const texts = ["facts", "tree", "body"].map((id) => $(id).textContent);
        return [document.images.length, ...texts];
    """
    images, *texts = evaluate(watch.report, script, tmp_path)
    assert images == 0
    assert all(name in text for text in texts)


def test_only_the_rows_in_view_of_100000_ops_are_built(tmp_path):
    x = torch.ones(2).half()
    with halfwatch.watch(max_ops=100_000) as watch:
        for _ in range(100_000):
            x + x
    script = """
        $("table").scrollTop = 1e9; $("table").onscroll();
        return [document.querySelectorAll("*").length, $("body").lastChild.firstChild.textContent];
    """
    elements, last = evaluate(watch.report, script, tmp_path)
    assert elements < 1000
    assert last == "100000"


def climbing(steps, name="up"):
    x = torch.ones(2).half()
    with halfwatch.watch() as watch:
        for step in range(steps):
            with halfwatch.Scope("flat"):
                x * 255.875
            with halfwatch.Scope(name):
                x * (255.875 * 2 ** (step / 4))
            watch.step()
    return watch.report


HISTORY = """
    const all = (tag) => [...$("history").querySelectorAll(tag)];
    const at = (text) => all("text").find((node) => node.textContent === text);
    const [x0, x10] = ["step 0", "step 10"].map((text) => at(text).x.baseVal[0].value);
    const [y0, y4] = ["limit", "4 bits"].map((text) => at(text).y.baseVal[0].value);
    const read = ({ x, y }) => [(10 * (x - x0)) / (x10 - x0), (4 * (y - y0)) / (y4 - y0)];
    const legend = () => [...$("legend").children].map((item) => item.textContent.slice(2));
    const seen = {
        height: $("history").getBoundingClientRect().height,
        ends: all("polyline").flatMap((line) => read([...line.points].at(-1))),
        forecast: all("[stroke-dasharray]").flatMap((line) =>
            read({ x: line.x2.baseVal.value, y: line.y2.baseVal.value })),
        overflows: all("path").map((mark) => read(mark.getPointAtLength(0))[0]),
        legend: legend(),
    };
    $("module").value = "FLA"; $("module").oninput();
    return { ...seen, filtered: legend(), images: document.images.length };
"""


def test_the_history_draws_a_climb_its_forecast_and_its_overflow(tmp_path):
    name = "</script><img src=x onerror=errors['push'](1)>"
    early = evaluate(climbing(21, name), HISTORY, tmp_path)
    assert (early["height"], early["images"], early["overflows"]) == (300, 0, [])
    assert early["ends"] == pytest.approx([20, 3, 20, 8], abs=0.01)
    assert early["forecast"] == pytest.approx([32, 0], abs=1.01)
    assert early["legend"][0].startswith(f"{name}: 3.0 bits at step 20, and would overflow at")
    assert early["legend"][1:] == early["filtered"] == ["flat: 8.0 bits at step 20"]
    late = evaluate(climbing(36), HISTORY, tmp_path)
    assert (late["overflows"], late["forecast"]) == (pytest.approx([33], abs=0.01), [])
    assert late["legend"][0] == "up: overflow in step 33"


def test_a_report_of_nothing(tmp_path):
    report = halfwatch.run(lambda: None)[1]
    script = 'return [$("verdict").textContent, $("training").offsetHeight];'
    verdict, history = evaluate(report, script, tmp_path)
    assert "not ok" in verdict and history == 0
