"""The report in headless Chromium, with no network."""

import os
import shutil

import numpy as np
import pytest
import xgboost
from playwright.sync_api import expect, sync_playwright
from sklearn.datasets import load_breast_cancer

import smhook
import smhook_xgb
from smhook.values.info import Kind
from tests.helpers import record, run_cli

HOSTILE = '</script><img src=x onerror="window.hacked=1"><a href="#x">{{7*7}}</a>'
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = os.environ.get("SMHOOK_TEST_CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def report(browser, tmp_path):
    """Opens the report of some runs. Afterwards, no error and no request may have occurred."""
    page, complaints = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(60_000)
    page.on("console", lambda entry: entry.type == "error" and complaints.append(entry.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda x: x.url.startswith(("file:", "data:")) or complaints.append(x.url))

    def open_report(*runs):
        result = run_cli("report", *runs, "--output", tmp_path / "report.html")
        assert result.returncode == 0, result.stderr
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_report
    page.close()
    assert complaints == []


def train(out_dir, nan_from=None, layers=("first", "second"), **arguments):
    random = np.random.default_rng(0)
    with smhook.BaseHook(out_dir, rules=False, **arguments) as hook:
        for number in range(60):
            is_nan = nan_from is not None and number >= nan_from
            record(hook, {"loss": np.nan if is_nan else 1 / (number + 1)})
            for order, layer in enumerate(layers):
                for prefix, kind, scale in [
                    ("", Kind.WEIGHT, 1),
                    ("gradient/", Kind.GRADIENT, np.nan if is_nan else 0.1),
                    ("update/", Kind.UPDATE, 0.001),
                    ("output/", Kind.OUTPUT, 1),
                ]:
                    source = layer if kind in (Kind.GRADIENT, Kind.UPDATE) else None
                    details = {"layer": layer, "order": order, "source": source}
                    entry = hook.recorder.declare(prefix + layer, kind, **details)
                    hook.recorder.step.capture([entry], [scale * random.normal(size=100)])
    return out_dir


def traces(page, selector):
    return page.locator(selector).first.evaluate("plot => plot.data")


def test_a_faulty_run(report, out_dir):
    page = report(train(out_dir, nan_from=25))
    expect(page.locator(".finding").first).to_contain_text("exploding_tensor")
    loss, bad = traces(page, "#charts .plot")
    assert loss["y"][:2] == [1, 0.5] and bad["x"] == list(range(25, 60))
    assert page.locator("#charts .scatterlayer path.js-line").count() == 1
    assert page.locator("#charts .plot").first.evaluate("plot => plot.layout.shapes[0].x0") == 25
    ratios = traces(page, "#map-updates-0")[0]["z"]
    assert np.allclose(ratios, -3, atol=0.3) and np.shape(ratios) == (2, 12)
    assert page.locator(".heatmaplayer image").count() == 3
    link = page.locator(".finding .plot-link").first
    link.click()
    expect(page.locator(link.get_attribute("href"))).to_be_in_viewport()


def test_search_and_history(report, out_dir):
    page = report(train(out_dir))
    expect(page.locator(".healthy")).to_contain_text("No findings")
    page.fill("#search", "GRAD second")
    expect(page.locator("#tensor-rows tr")).to_have_count(1)
    page.click("#tensor-rows button")
    expect(page.locator("#history .gtitle")).to_have_text("gradient/second")
    (norms,) = [trace for trace in traces(page, "#history") if trace["name"] == "l2"]
    steps, stored = smhook.create_trial(out_dir).tensor("gradient/second").series("l2")
    assert (norms["x"], norms["y"]) == (steps.tolist(), pytest.approx(stored))


def test_runs_overlay_and_the_profile_shows(report, tmp_path):
    page = report(train(tmp_path / "a"), train(tmp_path / "b", profile=True))
    assert [trace["name"] for trace in traces(page, "#charts .plot")] == ["a: TRAIN", "b: TRAIN"]
    assert "other" in [trace["name"] for trace in traces(page, "#time-1")]


def test_names_stay_text(report, out_dir):
    page = report(train(out_dir, nan_from=3, layers=[HOSTILE]))
    page.click("#tensor-rows button")
    expect(page.locator("#history .gtitle")).to_have_text(HOSTILE)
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
    assert page.locator("#charts .gtitle").all_text_contents() == ["logloss", "Tree depth"]
    gains = booster.get_score(importance_type="total_gain")
    (bars,) = traces(page, "#bars-importance-0")
    assert bars["x"][0] == pytest.approx(max(gains.values()) / sum(gains.values()), rel=1e-4)
    assert page.locator("#bars-shap-0 .bars path").count() > 5
    magnitudes = abs(booster[:1].predict(data, pred_contribs=True)[:, :-1]).mean(axis=0)
    (bars,) = traces(page, "#bars-magnitude-0")
    assert bars["x"][0] == pytest.approx(magnitudes.max(), rel=1e-4)
