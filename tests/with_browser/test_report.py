"""The report and the live page in headless Chromium, with no network but loopback."""

import numpy as np
import pytest
import xgboost
from playwright.sync_api import expect
from sklearn.datasets import load_breast_cancer

import smhook
import smhook_xgb
from smhook.probes import Probes
from smhook.report.page import render
from smhook.storage import open_store
from tests.report.runs import (
    HOSTILE,
    blocks,
    commit,
    declare,
    falling,
    spiking,
    step,
    train,
    with_losses,
)
from tests.report.stalled import leaking, stand_still
from tests.rules.helpers import Run
from tests.rules.test_transformers import attending, routing, runaway
from tests.with_browser.pages import drawn, labels, layout, traces

REPLACE_PAGE = """html => {
    const id = "plotly.js-style-global", { cssRules } = document.getElementById(id).sheet;
    const style = [...cssRules].map((rule) => rule.cssText).join("");
    document.open();
    document.write(html.replace("</head>", `<style id="${id}">${style}</style></head>`));
    document.close();
    scrollTo(0, 0);
}"""


@pytest.fixture
def report(page, tmp_path, monkeypatch):
    """The first is opened as a file. Later ones take over its Plotly, which is slow to load."""

    def open_report(*runs):
        trials, file = [smhook.create_trial(run) for run in runs], tmp_path / "report.html"
        if page.url.startswith("file:"):
            monkeypatch.setattr("smhook.report.page.get_plotlyjs", str)
            page.evaluate(REPLACE_PAGE, render(trials))
        else:
            file.write_text(render(trials), encoding="utf-8")
            page.context.set_offline(True)
            page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    return open_report


def test_a_faulty_run(report, out_dir):
    page = report(train(out_dir, nan_from=25))
    expect(page.locator(".finding").first).to_contain_text("exploding_tensor")
    loss, bad = traces(page, "#charts")
    assert loss["y"][:2] == [1, 0.5] and bad["x"] == list(range(25, 60))
    assert page.locator("#charts .scatterlayer path.js-line").count() == 1
    assert layout(page, "#charts")["shapes"][0]["x0"] == 25
    ratios = traces(page, "#map-updates-0")[0]["z"]
    assert np.allclose(ratios, -3, atol=0.3) and np.shape(ratios) == (2, 12)
    drawn(page, "#map-gradients-0"), drawn(page, "#map-outputs-0")
    assert page.locator(".heatmaplayer image").count() == 3
    buttons = drawn(page, "#charts").locator(".modebar-btn")
    titles = buttons.evaluate_all("all => all.map(each => each.dataset.title)")
    assert len(titles) == 2 and titles[0] == "Autoscale" and titles[1].startswith("Download")
    link = page.locator(".finding .plot-link").first
    link.click()
    expect(page.locator(link.get_attribute("href"))).to_be_in_viewport()


def test_a_leak_is_drawn_beside_its_limit(report, out_dir):
    page = report(leaking(out_dir))
    expect(page.locator(".finding").first).to_contain_text("memory_growth")
    used, limit = traces(page, "[data-memory]")
    assert (used["x"], used["y"]) == (list(range(40)), list(range(100, 900, 20)))
    assert limit["y"] == [1000, 1000]


def test_a_spikes_rows_and_layers(report, out_dir):
    with smhook.BaseHook(out_dir, rules=False) as hook:
        spiking(hook, ["first", HOSTILE])
    page = report(out_dir)
    cells = page.locator(".spike .rows .bad td:nth-child(-n+2)").all_text_contents()
    assert [each.strip() for each in cells] == ["5", "485", "1", "481"]
    widths = [each.bounding_box()["width"] for each in page.locator(".spike rect").all()]
    assert len(widths) == 8 and widths[0] > widths[1] > 3 * widths[2] > 0
    cells = page.locator(".spike .layers td:nth-child(-n+2)").all_text_contents()
    assert [each.strip() for each in cells] == [HOSTILE, "58", "first", "60"]
    assert page.locator(".spike polyline").first.bounding_box()["height"] > 15


def test_search_and_history(report, out_dir):
    page = report(train(out_dir))
    expect(page.locator(".healthy")).to_contain_text("No findings")
    page.fill("#search", "GRAD second")
    expect(page.locator("#tensor-rows tr")).to_have_count(1)
    page.click("#tensor-rows button")
    expect(page.locator("#history h3")).to_have_text("gradient/second")
    (norms,) = [trace for trace in traces(page, "#history") if trace["name"] == "l2"]
    steps, stored = smhook.create_trial(out_dir).tensor("gradient/second").series("l2")
    assert (norms["x"], norms["y"]) == (steps.tolist(), pytest.approx(stored))


def test_runs_overlay_and_the_profile_shows(report, tmp_path):
    page = report(train(tmp_path / "a", profile=True), train(tmp_path / "b", profile=True))
    assert [trace["name"] for trace in traces(page, "#charts")] == ["a: TRAIN", "b: TRAIN"]
    assert "other" in [trace["name"] for trace in traces(page, "#time-1")]
    assert layout(page, "#time-0")["xaxis"]["range"] == layout(page, "#time-1")["xaxis"]["range"]
    page.select_option("#axis", "time")
    seconds = traces(page, "#charts")[0]["x"]
    first, *_, last = smhook.create_trial(tmp_path / "a").iter_steps()
    assert seconds[0] == 0 and seconds[-1] == pytest.approx(
        last.wall_time - first.wall_time, abs=1e-3
    )


def test_names_stay_text(report, out_dir):
    page = report(train(out_dir, nan_from=3, layers=[HOSTILE]))
    page.click("#tensor-rows button")
    expect(page.locator("#history h3")).to_have_text(HOSTILE)
    assert labels(page, "#map-gradients-0") == [HOSTILE]
    drawn(page, "#history"), drawn(page, "#map-gradients-0").hover()
    assert page.locator("img, svg a").count() == 0
    assert page.evaluate("window.hacked") is None


def test_an_empty_run_and_one_of_nans_say_so(report, tmp_path):
    smhook.BaseHook(tmp_path / "empty").close()
    expect(report(tmp_path / "empty").locator("#findings")).to_contain_text("This run is empty")
    page = report(train(tmp_path / "nans", nan_from=0))
    expect(page.locator("#findings")).to_contain_text("only NaNs")


def test_xgboost(report, out_dir):
    data = xgboost.DMatrix(*load_breast_cancer(return_X_y=True))
    with smhook_xgb.Hook(
        out_dir, include_collections=["health", "average_shap", "full_shap"], train_data=data
    ) as hook:
        booster = xgboost.train(
            {"objective": "binary:logistic"}, data, 10, evals=[(data, "train")], callbacks=[hook]
        )
    page = report(out_dir)
    assert page.locator("#charts h3").all_text_contents() == ["logloss", "Tree depth"]
    gains = booster.get_score(importance_type="total_gain")
    (bars,) = traces(page, "#bars-importance-0")
    assert bars["x"][0] == pytest.approx(max(gains.values()) / sum(gains.values()), rel=1e-4)
    assert drawn(page, "#bars-shap-0").locator(".bars path").count() > 5
    magnitudes = abs(booster[:1].predict(data, pred_contribs=True)[:, :-1]).mean(axis=0)
    (bars,) = traces(page, "#bars-magnitude-0")
    assert bars["x"][0] == pytest.approx(magnitudes.max(), rel=1e-4)


def test_a_deep_model_is_folded_and_a_finding_opens_its_evidence(report, page, out_dir):
    culprit = "blocks.7.mlp.0"
    with smhook.BaseHook(out_dir, rules=False) as hook:
        entries = declare(hook, blocks(24))
        for number, loss in enumerate(falling(12)):
            opened = step(hook, loss, entries if number % 4 == 0 else ())
            if number == 6:  # a step that saved no statistics
                replay = {"layers": [{"layer": culprit, "nans": 64, "infs": 0}], "micro_batch": 2}
                Probes.non_finite(
                    opened, "forward", layer=culprit, operation="div", incident=replay
                )
    page.set_viewport_size({"width": 390, "height": 800})
    report(out_dir)
    evidence = page.locator(".evidence").first
    for text in (culprit, "TRAIN step 6", "micro-batch 2", "div", "64"):
        expect(evidence).to_contain_text(text)
    assert [6] in [x["x"] for x in traces(page, ".evidence") if x["name"] == "NaN or infinite"]
    page.click(".plot-link")
    expect(page.locator("#map-outputs-0")).to_be_in_viewport()
    names = labels(page, "#map-outputs-0")
    assert names[:3] == ["embed", "blocks", "0"] and len(names) == 27 + 3 + 2
    (row,) = traces(page, "#map-outputs-0")[1]["y"]
    button = page.locator("#map-outputs-0 .labels button").nth(row)
    expect(button).to_have_attribute("title", culprit)
    label, cross = button.bounding_box(), page.locator("#map-outputs-0 .point").bounding_box()
    assert label["y"] < cross["y"] + cross["height"] / 2 < label["y"] + label["height"]
    page.click("#map-outputs-0 [title='blocks.7']")
    assert traces(page, "#map-outputs-0")[1]["y"] == [labels(page, "#map-outputs-0").index("7")]
    page.fill("#layer-search", "blocks.23 attention")
    assert labels(page, "#map-outputs-0") == ["blocks.23.attention", "query", "out"]
    # On a narrow, dark screen.
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#tensor-rows tr").last.bounding_box()["height"] < 35
    assert layout(page, "#charts")["paper_bgcolor"] == "#1a212b"
    title, tools = (page.locator(f"#charts {x}").first.bounding_box() for x in ("h3", ".modebar"))
    assert title["y"] + title["height"] <= tools["y"]


def test_compared_runs_share_colours_and_scales_and_nothing_vanishes(report, tmp_path):
    wild = with_losses(tmp_path / "a/run", [1, 2, 1e3, 1e9], ["layer"], scale=1000)
    with smhook.BaseHook(tmp_path / "b/run", rules=False) as hook:
        for loss in (1, 0.5, 0.25, 0):
            step(hook, loss, declare(hook, ["layer"]))
            for number in range(13):
                hook.save_scalar(f"scalar {number:02}", loss)
    page = report(wild, tmp_path / "b/run")
    _, sound, above = traces(page, "#charts")
    assert (sound["name"], above["x"]) == ("b/run: TRAIN", [2, 3])
    assert layout(page, "#charts")["yaxis"]["range"][1] < 3
    page.click("#more summary")
    assert page.locator("#more h3").all_text_contents() == ["scalar/scalar 11", "scalar/scalar 12"]
    assert traces(page, "#more-charts")[0]["line"]["color"] == sound["line"]["color"]
    page.check("#log-scale")
    assert {x["name"]: x["x"] for x in traces(page, "#charts")}["b/run: zero or negative"] == [3]
    maps = [traces(page, f"#map-gradients-{index}")[0] for index in (0, 1)]
    assert [(each["zmin"], each["zmax"]) for each in maps] == [(0, 3)] * 2


@pytest.mark.long
def test_a_hang_comes_to_the_open_page_with_its_stacks_and_goes_again(
    page, server, out_dir, monkeypatch
):
    monkeypatch.setattr("smhook.job.stall_watch.LEAST_SECS", 1e9)  # the test is this job's rank 0
    page.goto(f"http://127.0.0.1:{server.port}/")
    with smhook.BaseHook(out_dir) as hook:
        for loss in falling(9):
            step(hook, loss, declare(hook, blocks(1)))
        hook.flush()
        page.click("#runs a")
        expect(page.locator("#findings")).to_contain_text("No findings so far", timeout=60_000)
        files = stand_still(out_dir)
        expect(page.locator(".ranks")).to_have_count(2, timeout=60_000)
        awaited, waiting = page.locator(".ranks").all()
        expect(awaited).to_contain_text("awaited worker_2 is in read_shard")
        expect(awaited.locator(".own").first).to_have_text(f"read_shard {HOSTILE}:32")
        expect(waiting).to_contain_text("worker_0, worker_1, worker_3 wait in the backward pass")
        waiting.locator("summary").click()
        expect(waiting.locator("ul li")).to_be_visible()
        open_store(out_dir).delete(files)
        expect(page.locator(".finding")).to_have_count(0, timeout=60_000)
    assert page.evaluate("window.hacked") is None


def test_a_spike_reaches_the_open_page_with_its_rows(page, server, out_dir):
    with smhook.BaseHook(out_dir, rules=False) as hook:
        step(hook, 5.0)
        commit(hook)
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.click("#runs a")
        spiking(hook)
        commit(hook)
        expect(page.locator(".spike .rows .bad")).to_have_count(2, timeout=30_000)
        assert page.locator(".spike rect").first.bounding_box()["width"] > 100
    page.goto("about:blank")


def test_a_nan_reaches_the_open_page_and_disturbs_nothing(page, server, out_dir):
    assert server.socket.getsockname()[0] == "127.0.0.1"
    page.goto(f"http://127.0.0.1:{server.port}/")
    expect(page.locator("#runs")).to_contain_text("No runs yet")
    with smhook.BaseHook(out_dir, rules=False) as hook:
        entries = declare(hook, [HOSTILE, *blocks(3)])
        for loss in falling(25):
            step(hook, loss, entries)
        page.click("#runs a")
        page.fill("#search", "update head")
        page.click("#tensor-rows button")
        page.wait_for_selector("#history .legend button")
        box = drawn(page, "#history").bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 600, box["y"] + 100, steps=2)
        page.mouse.up()
        zoom = layout(page, "#history")["xaxis"]["range"]
        top = page.locator("#history").bounding_box()["y"]
        assert 0 < zoom[0] < zoom[1] < 9
        step(hook, np.nan, entries)
        hook.recorder.end_step()  # not flushed: the hook's own timers must bring it
        expect(page.locator("#verdict .error")).to_be_in_viewport(timeout=15_000)
    expect(page.locator(".facts")).to_contain_text("finished", timeout=60_000)
    assert page.locator("#history").bounding_box()["y"] == pytest.approx(top, abs=2)
    assert traces(page, "#history")[0]["x"] == [*range(10), 25]
    assert layout(page, "#history")["xaxis"]["range"] == zoom
    expect(page.locator("#history h3")).to_have_text("update/head")
    expect(page.locator("#tensor-rows tr")).to_have_count(1)
    assert page.locator("img").count() == 0
    page.evaluate("window.changes = 0; Plotly.react = () => window.changes++; 0")
    for _ in range(2):
        page.wait_for_event("requestfinished")
    assert page.evaluate("changes") == 0
    server.shutdown()
    expect(page.locator("#trouble")).to_contain_text("out of date", timeout=60_000)
    page.goto("about:blank")


def test_attentions_series_are_its_evidence(report, out_dir):
    attending(Run(out_dir), 400, runaway).hook.close()
    page = report(out_dir)
    expect(page.locator(".finding").first).to_contain_text("attention_collapse")
    titles = ["Largest attention logit in attn", "Attention entropy (nats) in attn"]
    expect(page.locator(".evidence h3")).to_have_text(titles)
    (logits,), (entropy,) = (traces(page, f".evidence .figure >> nth={at}") for at in (0, 1))
    assert logits["y"] == pytest.approx([runaway(x) for x in logits["x"]], 1e-3)
    assert entropy["y"][0] > 1 > 0.1 > entropy["y"][-1]
    axis = layout(page, ".evidence .figure")["yaxis"]
    assert axis["type"] == "log" and 10 ** axis["range"][1] > logits["y"][-1]


@pytest.mark.long
def test_experts_shares_reach_the_open_page(page, server, out_dir):
    shares = [0, 0, 0.1, 0, 0, 0.1, 0.1, 0.1, 0.1, 0.1, 0.4]
    run = routing(Run(out_dir), 200, lambda step: shares if step > 9 else [1 / 11] * 11)
    run.hook.flush()
    page.goto(f"http://127.0.0.1:{server.port}/")
    page.click("#runs a")
    title = page.locator(".evidence h3")
    expect(title).to_have_text("Each expert's share of the tokens in moe", timeout=60_000)
    heat, idle = traces(page, ".evidence .figure")
    assert [row[-1] for row in heat["z"]] == pytest.approx(shares)
    assert set(idle["y"]) == {0, 1, 3, 4}
    routing(run, 1, lambda step: [1] + [0] * 10).hook.close()
    latest = "document.querySelector('.evidence .plot')?.data?.[0].z[0].at(-1)"
    page.wait_for_function(f"() => {latest} == 1")
    page.goto("about:blank")


@pytest.mark.long
def test_in_a_notebooks_frame_it_draws_and_its_links_stay_inside(page, tmp_path):
    report = smhook.create_trial(train(tmp_path / "run")).report()
    (tmp_path / "notebook.html").write_text(report._repr_html_(), encoding="utf-8")
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frames[1]
    frame.click("nav [href='#layers']")
    frame.wait_for_selector("#maps .plot[data-drawn='true']")
    assert frame.url == "about:srcdoc" and frame.evaluate("scrollY") > 0
    page.goto("about:blank")
