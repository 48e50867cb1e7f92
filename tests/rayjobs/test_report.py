import base64
import hashlib
import html
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rayjobs import runs, storage
from rayjobs.errors import UserError
from rayjobs.report.page import write_report
from tests.rayjobs.tuning.test_policy import sweep
from tests.support import read_lines, scripted_sweep, toy_config, train

AWKWARD = """</script><img src=x.png onerror="document.title='run'"><!-- it's $HOME & more"""
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --window-size=1280,900 --virtual-time-budget=2000"


def page_of(folder):
    return Path(write_report(str(folder))).read_text()


def charts_of(page):
    return {chart["title"]: chart for chart in map(json.loads, re.findall("application/json>(.*?)</script>", page))}


def rows_of(page, table):
    body = re.search(f'<table id="{table}">.*?<tbody>(.*?)</tbody>', page)[1]
    cells = [re.findall("<td.*?>(.*?)</td>", row) for row in body.split("</tr>")[:-1]]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]


def in_browser(page, folder, driver):
    """What the body of an async function returns. The page's policy is widened by that one script."""
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    script = f"""const all = selector => [...document.querySelectorAll(selector)], errors = [];
        addEventListener("error", event => errors.push(event.message));
        const drive = async () => {{ {driver} }};
        onload = async () => document.body.textContent = JSON.stringify([errors, await drive()]);"""
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = page.replace("script-src ", f"script-src 'sha256-{allowed}' ", 1)
    (folder / "driven.html").write_text(page.replace("<style>", f"<script>{script}</script><style>", 1))
    flags = [*FLAGS.split(), f"--user-data-dir={folder}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]  # it still asks Google for updates
    command = [CHROMIUM, *flags, "--dump-dom", (folder / "driven.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    errors, result = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert errors == []
    return result


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = {"train.steps": 64, "train.eval_every": 16, "batch.lanes": 4, "task.most": 5, "sources.a.ratio": 3}
    settings |= {"curriculum.scale": {"shape": "triangle", "amplitude": 2, "period": 20}, "task.every": 16}
    settings |= {"task.scores": [4, 2, 3, 1], "train.metric": {"score": 3, "loss": 1}, "train.mode": "min"}
    train(toy_config(folder, {"a": 50, "b": 20}), folder / "run", settings)
    return folder / "run"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Trials 000 and 004 finish, 001 and 002 are pruned at steps 1 and 3, and 003 diverges."""
    folder = tmp_path_factory.mktemp("sweep")
    config = scripted_sweep(folder, [[10, 10, 9], [100], [9.5, 20], ["nan"], [3, 2, 2.5]], steps=9)
    config["search"]["space"] |= {"optimizer.lr": {"loguniform": [1e-4, 1]}, "task.lang": {"choice": [AWKWARD]}}
    config["search"] |= {"trials": 5, "algorithm": "random"}
    out = folder / "Bob's <b> $(sweep)"
    sweep(config, out)
    summary = runs.read_summary(str(out))
    summary["trials"][1]["error"] = summary["trials"][3]["error"] = AWKWARD
    runs.update_summary(str(out), summary)
    return out


def test_a_runs_curves_are_its_logged_numbers(run):
    page, lines = page_of(run), read_lines(run / "metrics.jsonl")
    charts, evaluated = charts_of(page), [line for line in lines if "valid/loss" in line]
    for title, key in {"Training loss": "loss", "Knob scale": "curriculum/scale", "Learning rate": "lr"}.items():
        assert charts[title]["series"][0]["x"] == list(range(1, 65))
        assert charts[title]["series"][0]["y"] == pytest.approx([line[key] for line in lines], rel=1e-5)
    scores = [(3 * line["valid/score"] + line["valid/loss"]) / 4 for line in evaluated]
    assert charts["Validation mean(3 score, 1 loss)"]["series"][0]["y"] == pytest.approx(scores, rel=1e-5)
    (record,) = charts["Best mean(3 score, 1 loss) against time"]["series"]
    assert record["x"] == [line["seconds"] for line in evaluated]
    assert record["y"] == pytest.approx([scores[0], scores[1], scores[1], scores[3]], rel=1e-5)
    assert {each["name"]: set(each["y"]) for each in charts["Mix"]["series"]} == {"a": {0.75}, "b": {0.25}}
    assert [row[:5] for row in rows_of(page, "sources")] == [["a", "40", "10", "0", "192"], ["b", "16", "4", "0", "64"]]


@pytest.mark.parametrize("kept", [0, 20, 3000, -9])
def test_a_half_written_line_is_left_out(run, tmp_path, kept):
    copy = shutil.copytree(run, tmp_path / "copy")
    content = (run / "metrics.jsonl").read_bytes()[:kept]
    (copy / "metrics.jsonl").write_bytes(content)
    page = page_of(copy)
    loss = charts_of(page).get("Training loss", {"series": [{"x": []}]})
    assert len(loss["series"][0]["x"]) == content.count(b"\n") and "<h2>Errors" not in page


def test_damaged_metrics_are_named_and_the_rest_is_shown(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "metrics.jsonl").write_bytes(b"\0\0\n" + (run / "metrics.jsonl").read_bytes())
    page = page_of(copy)
    assert "metrics.jsonl is damaged" in page and len(rows_of(page, "sources")) == 2


def test_a_long_run_is_thinned_and_keeps_its_spike_and_its_one_evaluation(tmp_path):
    lines = [
        {"step": step, "loss": 1 / step, "seconds": step, "phase": "a" if step < 7000 else "b"}
        for step in range(1, 50_001)
    ]
    lines[31_416]["loss"], lines[500]["loss"] = 99, None
    lines[12_344] |= {"valid/bleu": 7, "valid/samples": [["text", 1]]}
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    best = {"step": 12_345, "metric": "bleu", "mode": "max", "value": 7}
    runs.update_summary(str(tmp_path), {"status": "finished", "step": 50_000, "steps": 50_000, "best": best})
    charts = charts_of(page_of(tmp_path))
    (loss,) = charts["Training loss"]["series"]
    assert len(loss["x"]) < 700 and (loss["x"][0], loss["x"][-1]) == (1, 50_000)
    assert loss["x"][loss["y"].index(99)] == 31_417
    assert charts["Training loss"]["rules"] == [[6999, "b"]]
    assert charts["Validation bleu"]["series"][0]["x"] == [12_345]


def test_a_sweep_shows_where_each_trial_ended_and_why_the_winner_won(swept):
    page = page_of(swept)
    charts, trials = charts_of(page), runs.read_summary(str(swept))["trials"]
    assert [row[:4] for row in rows_of(page, "trials")] == [
        ["004", "finished", "2", "9"],
        ["002", "pruned", "9.5", "3"],
        ["000", "pruned", "10", "1"],
        ["001", "pruned", "100", "1"],
        ["003", "diverged", "", "1"],
    ]
    curves = {each["trial"]: (each["name"], each["y"]) for each in charts["Validation score"]["series"]}
    assert (curves["002"], curves["004"]) == (("pruned", [9.5, 20, 20]), ("best", [3, 2, *[2.5] * 7]))
    assert [step for step, _ in charts["Validation score"]["rules"]] == [1, 3]
    record = charts["Best score against time"]["series"][0]
    assert (record["x"][0], record["y"][0]) == (trials[4]["ended"], 2)
    points = {each["trial"]: (*each["x"], *each["y"]) for each in charts["optimizer.lr"]["series"]}
    assert points == {trial["id"]: (trial["params"]["optimizer.lr"], trial["value"]) for trial in trials}


def test_the_command_survives_a_shell_and_repeats_the_winner(swept):
    command = html.unescape(re.search('id="command">(.*?)</pre>', page_of(swept))[1])
    words = subprocess.run(
        ["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True
    ).stdout.splitlines()
    assert words == shlex.split(command) == ["rayjobs", "train", f"{swept}/best.yaml", "--out", f"{swept}-again"]
    train(words[2], words[4])
    losses = [[line["loss"] for line in read_lines(f"{out}/metrics.jsonl")] for out in (words[4], swept / "trials/004")]
    assert losses[0] == losses[1]


def test_a_sweep_with_no_winner_offers_no_command(tmp_path):
    config = toy_config(tmp_path, search={"trials": 9, "space": {"optimizer.lr": {"uniform": [0.1, 1]}}})
    sweep(config, tmp_path / "failed", {"task.fail_at": 1})
    page = page_of(tmp_path / "failed")
    assert "trial 000, trial 001, trial 002, trial 003" in page and page.count("ZeroDivisionError: ") == 1
    assert 'id="command"' not in page

    policy, _ = sweep(scripted_sweep(tmp_path, [[7], [8]], steps=9), tmp_path / "young", kill_during="000")
    policy.summarise("running")
    page = page_of(tmp_path / "young")
    assert charts_of(page)["Validation score"]["series"][0]["y"] == [7] and 'id="command"' not in page


def test_a_bucket_gives_the_same_page(swept, tmp_path):
    for file in [*swept.rglob("*.json"), *swept.rglob("*.jsonl")]:
        uri = f"mock://report/sweep/{file.relative_to(swept)}"
        filesystem, inside = storage.locate(uri)
        filesystem.create_dir(os.path.dirname(inside))
        storage.write(uri, file.read_bytes())
    assert write_report("mock://report/sweep") == "mock://report/sweep/report.html"
    page = storage.read("mock://report/sweep/report.html").decode()
    assert charts_of(page) == charts_of(page_of(swept)) and "download mock://report/sweep/best.yaml" in page
    assert write_report("mock://report/sweep", str(tmp_path / "here.html")) == str(tmp_path / "here.html")
    assert (tmp_path / "here.html").read_text() == page


def test_a_target_that_cannot_be_written_is_the_users_error(run, tmp_path):
    with pytest.raises(UserError, match="cannot write"):
        write_report(str(run), str(tmp_path))


def test_neither_the_task_nor_a_heavy_library_is_imported(swept):
    script = "import sys, rayjobs.report.page as p, rayjobs.status as s\n"
    script += "p.write_report(sys.argv[1]); s.status_of(sys.argv[1]); print(*sys.modules)"
    found = subprocess.run([sys.executable, "-c", script, swept], capture_output=True, text=True, check=True)
    assert not {"torch", "ray", "pandas"} & set(found.stdout.split())  # the toy task would import torch


@pytest.fixture(scope="module")
def seen(swept, tmp_path_factory):
    """One visit to the sweep's page."""
    folder = tmp_path_factory.mktemp("browser")
    (folder / "beside.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>')
    driver = """
        const order = () => all("#trials td:first-child").map(each => each.textContent).join(" ");
        const sort = column => (all("#trials th button")[column].click(), order());
        const chart = title => document.querySelector(`svg[aria-label="${title}"]`), curves = chart("Validation score");
        const end = trial => curves.querySelector(`[data-trial="${trial}"] circle`);
        const ticks = [...chart("optimizer.lr").querySelectorAll("text.x")];
        const {x, y} = end("002").getBoundingClientRect();
        curves.dispatchEvent(new PointerEvent("pointermove", {clientX: x + 4, clientY: y + 4}));
        return {
          orders: [sort(2), sort(2), sort(0)],
          text: document.body.innerText, foreign: all("img, h1 b").length, title: document.title,
          figures: all("figure").length, drawn: all("figure svg").length,
          broken: /NaN|Infinity/.test(all("svg").map(each => each.innerHTML)),
          rungs: [...curves.querySelectorAll(".rule")].map(each => each.getAttribute("x1")),
          pruned: ["001", "002"].map(trial => end(trial).getAttribute("cx")),
          ticks: ticks.map(each => [+each.textContent, +each.getAttribute("x")]),
          hovered: [curves.previousSibling.lastChild.textContent, all("tr.lit td")[0].textContent],
          styled: getComputedStyle(curves.querySelector("path")).fill,
          request: await new Promise(done => Object.assign(new Image(), {
            onload: () => done("made"), onerror: () => done("refused"), src: "beside.svg"})),
        };"""
    return in_browser(page_of(swept), folder, driver)


def test_in_a_browser_the_table_sorts_numbers_as_numbers_and_blanks_last(seen):
    assert seen["orders"] == ["004 002 000 001 003", "001 000 002 004 003", "000 001 002 003 004"]


def test_in_a_browser_the_charts_are_drawn_to_scale(seen):
    assert seen["drawn"] == seen["figures"] > 5 and not seen["broken"] and seen["styled"] == "none"
    assert seen["pruned"] == seen["rungs"]
    assert seen["hovered"] == ["trial 002: 20 at 3", "002"]
    (a, at_a), (b, at_b), (c, at_c) = seen["ticks"][:3]
    assert (b / a, at_b - at_a) == pytest.approx((c / b, at_c - at_b))  # a log axis


def test_in_a_browser_users_text_stays_text_and_no_request_is_made(seen, swept):
    assert (seen["foreign"], seen["title"], seen["request"]) == (0, f"{swept.name} · rayjobs", "refused")
    assert seen["text"].count(AWKWARD) == 7  # the winner's values, five rows, and one error for two trials
