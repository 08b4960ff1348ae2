"""`smhook serve` on real jobs. Screenshots are left in the test's folder."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from smhook.report.live import app
from smhook.storage import open_store
from tests.report.runs import blocks, falling, with_losses
from tests.with_browser.pages import drawn, traces

pytestmark = pytest.mark.long

RANKS = """
import pathlib, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, go = torch.optim.SGD(model.parameters(), 0.01), pathlib.Path(sys.argv[1])
for step in range(2000):
    x = torch.randn(16, 4)
    if dist.get_rank() == 1 and go.exists():
        x[0] = torch.nan
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    time.sleep(0.1)
"""


def opened(page, server, name):
    page.goto(f"http://127.0.0.1:{server.port}/runs/")
    page.click(f"#runs a:has-text('{name}')")
    page.wait_for_selector("body[data-ready]")
    return page


def photograph(page, folder, name):
    page.set_viewport_size({"width": 1300, "height": 1700})
    drawn(page, "#maps" if page.locator("#maps .plot").count() else "#charts")
    page.screenshot(path=folder / f"{name}.png")


def test_a_nan_on_one_rank_reaches_the_webhook_and_the_page(page, server, webhook, tmp_path):
    script, go = tmp_path / "train.py", tmp_path / "go"
    script.write_text(RANKS)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "smhook", "run", "--out-dir", tmp_path / "ranks", "--notify", webhook.url]
    with subprocess.Popen([*command, script, go], cwd=tmp_path) as job:
        try:
            opened(page, server, "ranks")
            page.wait_for_selector("#charts .plot")
            go.touch()
            began = time.monotonic()
            expect(page.locator(".finding").first).to_contain_text("worker_1", timeout=60_000)
            print(f"the page had it after {time.monotonic() - began:.1f} s")
            assert webhook.titles == ["exploding tensor"]
            photograph(page, tmp_path, "ranks")
        finally:
            job.terminate()


def test_a_resumed_keras_run_and_a_sweep(page, server, tmp_path):
    import keras

    import smhook_tf

    x = np.random.default_rng(0).normal(size=(320, 4))
    for name, rates in (("resumed", [0.01, 0.01]), ("sweep", [0.001, 0.01, 0.1])):
        for number, rate in enumerate(rates):
            if name == "sweep" or not number:
                layers = [keras.layers.Dense(8, "relu", name="a"), keras.layers.Dense(1, name="b")]
                model = keras.Sequential([keras.Input((4,)), *layers])
                model.compile(keras.optimizers.SGD(rate), "mse")
            first = 3 * number * (name == "resumed")
            with smhook_tf.KerasHook(str(tmp_path / name)) as hook:
                epochs = {"initial_epoch": first, "epochs": first + 3, "validation_split": 0.2}
                model.fit(x, x.sum(1), callbacks=[hook], verbose=0, **epochs)
    assert traces(opened(page, server, "resumed"), "#charts")[0]["x"] == list(range(48))
    photograph(page, tmp_path, "resumed")
    page.goto(f"http://127.0.0.1:{server.port}/runs/")
    page.screenshot(path=tmp_path / "list.png")
    lines = traces(opened(page, server, "sweep"), "#charts")
    assert len({each["line"]["color"] for each in lines if len(each["x"]) == 24}) == 3
    photograph(page, tmp_path, "sweep")


def test_a_deep_model_on_s3(page, s3_run, tmp_path):
    with_losses(f"{s3_run}/deep", falling(1000), blocks(24))
    served = app.make(open_store(s3_run), 0)
    threading.Thread(target=served.serve_forever, args=[0.05], daemon=True).start()
    try:
        page.goto(f"http://127.0.0.1:{served.port}/runs/")
        expect(page.locator("#runs")).to_contain_text("finished", timeout=60_000)
        began = time.monotonic()
        page.click("#runs a")
        assert traces(page, "#charts")[0]["y"][:2] == [1, 0.5]
        print(f"the first chart was drawn after {time.monotonic() - began:.1f} s")
        photograph(page, tmp_path, "deep")
        page.goto("about:blank")
    finally:
        served.shutdown()
