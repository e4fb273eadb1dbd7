"""The page in headless Chromium, and the figures."""

import itertools
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import torch
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from circuitkit import Circuit, InputError, Provenance, Shape, evaluate_circuit, explain, graph_at

from helpers import MANY_ROWS, cli, write_task

HOSTILE = "</script><img src=x onerror=alert(1)>$\\x$"
ALONG_EDGES = """
const {picture} = explorers[0], points = [];
for (const {arrow, element} of picture.arrows) {
  const path = element.firstChild, length = path.getTotalLength();
  for (const share of [0.1, 0.3, 0.5, 0.7, 0.9]) {
    const {x, y} = path.getPointAtLength(share * length).matrixTransform(path.getScreenCTM());
    points.push([explorers[0].describeArrow(arrow), x, y]);
  }
}
return points;
"""
UNDER_BOXES = """
const {arrows, diagram} = explorers[0].picture;
const isUnder = (box) => ([x, y]) =>
  Math.abs(x - box.x) < box.width / 2 && Math.abs(y - box.y) < box.height / 2;
return arrows.filter(({arrow, line}) => diagram.boxes.some((box) =>
  box.label !== arrow.source && box.label !== arrow.target && line.some(isUnder(box)))).length;
"""


def visit(browser, path="page.html", width=1400):
    size = {"width": width, "height": 1200, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get(Path(path).resolve().as_uri())
    assert browser.get_log("browser") == []


def one(browser, selector):
    return browser.find_element("css selector", selector)


def every(browser, selector):
    return browser.find_elements("css selector", selector)


def large_circuit():
    graph = graph_at("edge", Shape(32, 32, 4096, 128, 14336, False))
    draws = torch.Generator().manual_seed(0)
    strength = torch.rand(len(graph.nodes) + 1, generator=draws) ** 20
    strength[[0, -1]] = 2
    values = graph.from_nodes(strength[:-1]) * graph.at_fed_nodes(strength)[graph.destination_of]
    values *= torch.randn(graph.size, generator=draws)
    origin = Provenance(model="large", task="", algorithm="random")
    return Circuit(graph=graph, values=values, mask=values != 0, provenance=origin).keep_top(1500)


@pytest.mark.parametrize("level", ["node", "neuron", "edge"])
def test_the_page_shows_what_was_measured(able, browser, level):
    circuit = able(discovery__level=level)
    report = evaluate_circuit(circuit, report_path="r.json")
    cli("report", circuit.artifact_path, "-r", "r.json", "-o", "page.html")
    visit(browser)
    assert f"{report.size['kept']:,} of {circuit.graph.size:,}" in one(browser, "h1").text
    assert f"{report.patching_score:.0%}" in one(browser, "h1").text
    findings = one(browser, ".findings").text
    assert f"{report.cmd:.3f}" in findings and all(m in findings for m in report.meanings.values())
    marked = every(browser, ".curve .series")[-1].find_element("tag name", "circle")
    assert f"this circuit: {report.patching_score:.3f}" in marked.accessible_name
    kept = zip(circuit.graph.nodes.names, circuit.kept_nodes(), strict=True)
    drawn = {box.get_attribute("data-name") for box in every(browser, ".picture .box")}
    assert drawn == {"logits", *(name for name, is_kept in kept if is_kept)}
    one(browser, '.heatmap [data-name="A2.0"]').send_keys(Keys.DOWN, Keys.RIGHT * 2)
    name, score = re.match(r"(\S+).*Score (\S+);", one(browser, "#tip").text, re.DOTALL).groups()
    assert name == "A1.2" and float(score) == pytest.approx(circuit.node_scores[name], rel=0.01)
    if level == "neuron":
        one(browser, ".components .chip").click()
        assert one(browser, ".inspector h2").text.startswith(circuit.kept[0])
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_hovering_anywhere_along_an_edge_names_it(able, browser):
    able(discovery__level="edge", pruning__top=40).plot("page.html")
    visit(browser)
    points, right = browser.execute_script(ALONG_EDGES), 0
    for wanted, x, y in points:
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": x, "y": y})
        right += one(browser, "#tip").get_attribute("textContent") == wanted
    assert len(points) >= 100 and right >= 0.95 * len(points)
    assert browser.execute_script(UNDER_BOXES) == 0
    assert len(every(browser, ".arrow polygon")) == len(points) // 5


def test_a_click_or_a_search_isolates_a_node_and_lists_its_edges(able, browser):
    circuit = able(discovery__level="edge", pruning__top=60)
    explanation = explain(circuit)
    explanation.save("page.html")
    visit(browser)
    Select(one(browser, ".mode")).select_by_value("node")
    edges = circuit.graph.names(circuit.graph.without_dead_ends(circuit.mask))
    name = next(name for name in explanation.nodes if name.startswith("A"))
    inputs = [edge for edge in edges if f"->{name}<" in edge]
    outputs = [edge for edge in edges if edge.startswith(f"{name}->")]
    one(browser, f'.box[data-name="{name}"]').click()
    assert len(every(browser, ".arrow:not(.faded)")) == len(inputs) + len(outputs) < len(edges)
    assert len(every(browser, ".inputs .chip")) == len(inputs)
    assert len(every(browser, ".outputs .chip")) == len(outputs)
    assert one(browser, ".sentence").text == explanation.nodes[name]["sentence"]
    assert every(browser, ".attention .token")
    ActionChains(browser).send_keys(Keys.ESCAPE).perform()
    assert not every(browser, ".faded")
    one(browser, ".search").send_keys(name.replace("A", "L").replace(".", "H"))
    assert one(browser, ".chosen").get_attribute("data-name") == name


def test_it_fits_a_phone_and_has_a_dark_theme(able, browser):
    cli("report", able(discovery__level="edge").artifact_path, "-o", "page.html")
    visit(browser, width=390)
    one(browser, ".settings summary").click()
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    assert min(value.size["width"] for value in every(browser, ".settings dd")) > 300
    labels = [text.rect for text in every(browser, ".curve text") if text.text.endswith("%")]
    assert len(labels) > 3
    assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(labels))
    before = one(browser, "body").value_of_css_property("background-color")
    one(browser, "#theme").click()
    assert one(browser, "body").value_of_css_property("background-color") != before


def test_a_large_model_is_drawn_and_the_slider_is_right_after_back(browser):
    large_circuit().plot("page.html")
    visit(browser)
    assert len(every(browser, ".heatmap button")) == 32 * 33
    one(browser, ".size").send_keys(Keys.END)
    assert one(browser, ".shown").text.startswith("The 1,000 strongest")
    assert len(every(browser, ".arrow")) == 1000
    browser.get("about:blank")
    browser.back()
    size = [10, 20, 50, 100, 200, 500, 1000][int(one(browser, ".size").get_property("value"))]
    assert len(every(browser, ".arrow")) == size


def test_an_imported_circuit_is_shown_beside_another(able, browser):
    circuit = able(discovery__level="edge", pruning__top=30, output_path="c.pt")
    circuit.keep_top(12).save("few.pt")
    cli("convert", "c.pt", "--to", "mib", "-o", "mib.json")
    cli("report", "mib.json", "--beside", "few.pt", "-o", "page.html")
    visit(browser)
    first, second = every(browser, "article")
    assert first.rect["y"] == second.rect["y"] and "Jaccard" in one(browser, "#difference").text
    assert "faithfulness is unknown" in first.text and "effect on capitals" in second.text
    one(first, '.box[data-name="logits"]').click()
    assert [h.text.split()[0] for h in every(browser, ".inspector h2")] == ["logits"] * 2


def test_users_text_stays_text(able, browser, tmp_path):
    rows = [[HOSTILE + a, answer, HOSTILE + b, foil] for a, answer, b, foil in MANY_ROWS]
    circuit = able(task=write_task(tmp_path, rows, name=HOSTILE), discovery__level="neuron")
    explain(circuit).save("page.html")
    visit(browser)
    one(browser, ".search").send_keys(next(name for name in circuit.kept if "[" in name))
    assert HOSTILE in one(browser, ".inspector").text and HOSTILE in one(browser, "h1").text
    assert HOSTILE in one(browser, ".examples").get_attribute("textContent")
    assert every(browser, "img") == every(browser, ".curve") == []


def test_it_works_inline_in_a_notebook(able, browser):
    Path("notebook.html").write_text(explain(able())._repr_html_(), encoding="utf-8")
    visit(browser, "notebook.html")
    browser.switch_to.frame(0)
    WebDriverWait(browser, 20).until(lambda _: every(browser, ".picture svg"))
    one(browser, ".inspector .chip").click()
    assert one(browser, ".sentence").text


def test_report_does_not_show_another_circuits_evaluation(able):
    path = able(output_path="c.pt").artifact_path
    evaluate_circuit(path, report_path="c_report.json")
    replaced = able(output_path="c.pt", pruning__target_sparsity=0.7)
    assert not Path("c_report.json").exists()
    refusal = cli("report", path, "-r", "c_earlier_report.json", status=2).stderr
    assert "not an evaluation of this" in refusal
    cli("report", path)
    assert (
        evaluate_circuit(replaced).findings["Faithfulness, the rest patched"]
        in Path("c_report.html").read_text()
    )


def test_scores_by_position_are_stored_and_shown(able, browser):
    circuit = able(discovery__algorithm="peap")
    cli("report", circuit.artifact_path, "--no-evaluate", "-o", "page.html")
    visit(browser)
    by_position, between = every(browser, ".table")
    table = circuit.tables[0]
    cell = one(by_position, f'[aria-label^="input, {table.columns[1]}:"]').accessible_name
    assert float(cell.split()[-1]) == pytest.approx(float(table.values[0, 1]), rel=0.01)
    assert "differing → end" in between.text


def test_figures_are_vectors_with_their_legends(able):
    circuit = able(discovery__level="edge")
    report, explanation = evaluate_circuit(circuit, pillars="patching,curve"), explain(circuit)
    legends = {
        "graph": "helps the answer",
        "roles": "opposes it",
        "heatmap": "score, on the heads' scale",
        "curve": "this circuit",
        "lens": "answer's lead",
        "attention": "attention",
    }
    for figure, legend in legends.items():
        for suffix in ("svg", "pdf"):
            report.save(f"figure.{suffix}", figure=figure, explanation=explanation)
        elements = list(ET.parse("figure.svg").iter())
        assert legend in [element.text for element in elements]
        assert not any(element.tag.endswith("image") for element in elements)
        assert b"/Subtype /Image" not in Path("figure.pdf").read_bytes()
    with pytest.raises(InputError, match="needs an evaluation"):
        circuit.plot("figure.svg", figure="curve")
    with pytest.raises(InputError, match="of another circuit"):
        circuit.keep_top(3).plot("figure.svg", explanation=explanation)
