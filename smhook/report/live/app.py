"""The web server. It only reads, and only for a browser that has asked for this machine."""

import hashlib
import logging
import socket
import time
from collections.abc import Mapping
from typing import Any

from smhook._messages import install_hint, printable
from smhook.exceptions import RunNotFound, SMHookError
from smhook.report import page
from smhook.report.live.catalogue import Catalogue
from smhook.storage import Store

try:
    import flask
    from werkzeug.serving import BaseWSGIServer, make_server
except ImportError:
    raise SMHookError(install_hint("flask", "serve")) from None

HOST = "127.0.0.1"
#: The list of runs reads for about this long, and goes on at the page's next request.
_LIST_SECS = 1.0
_TEXTS = (*page.TEXTS, "runs")
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def make(root: Store, port: int) -> BaseWSGIServer:
    """A server that is bound, and waits for `serve_forever`. Port 0 is any that is free."""
    app = create_app(root)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # or a line for every poll
    # Bound here, since Werkzeug would exit on a port that is taken.
    with socket.create_server((HOST, port)) as bound:
        return make_server(HOST, port, app, threaded=True, fd=bound.fileno())


def create_app(root: Store) -> flask.Flask:
    catalogue = Catalogue(root)
    catalogue.runs()  # a store that cannot be listed is an error now
    app = flask.Flask(__name__, static_folder=None)
    # Another site could otherwise give its own name this address, and read the runs.
    app.config["TRUSTED_HOSTS"] = [HOST, "localhost"]

    @app.get("/")
    def home() -> Any:
        only = [key for key, run in catalogue.runs().items() if run.name == ""]
        return flask.redirect(f"/runs/{only[0]}/" if only else "/runs/")

    @app.get("/runs/")
    def runs() -> str:
        return _whole("runs.html", _list_parts(catalogue))

    @app.get("/runs/news")
    def news_of_runs() -> flask.Response:
        return _news(_list_parts(catalogue))

    @app.get("/runs/<key>/")
    def report(key: str) -> str:
        return _whole("report.html", _report_parts(catalogue, key))

    @app.get("/runs/<key>/news")
    def news(key: str) -> flask.Response:
        return _news(_report_parts(catalogue, key))

    @app.get("/plotly.js")
    def plotly() -> flask.Response:
        kept = {"Cache-Control": "max-age=3600"}
        return flask.Response(page.plotly_script(), mimetype="text/javascript", headers=kept)

    for kind in (SMHookError, OSError):
        app.register_error_handler(kind, _refusal)
    app.after_request(_with_headers)
    return app


def _list_parts(catalogue: Catalogue) -> dict[str, Any]:
    runs, deadline = catalogue.runs(), time.monotonic() + _LIST_SECS
    for run in sorted(runs.values(), key=lambda run: run.looked_at):
        if time.monotonic() < deadline:
            run.update_rows()
    url = catalogue.root.url
    listed = [
        {"key": key, "name": run.name or url, "rows": run.rows, "remark": run.remark}
        for key, run in runs.items()
    ]
    rows = page.template("rows.html").render(runs=listed)
    return {"title": f"smhook: {url}", "root": url, "runs": rows}


def _report_parts(catalogue: Catalogue, key: str) -> dict[str, Any]:
    """Histories are most of a report's bytes, so only those that the page shows are sent."""
    if (run := catalogue.find(key)) is None:
        raise RunNotFound("There is no such run.")
    parts = run.parts(flask.request.args.get("training", type=int))
    asked = flask.request.args.getlist("tensor")
    histories = [
        [x | {"tensors": {k: x["tensors"][k] for k in asked if k in x["tensors"]}} for x in each]
        for each in parts["histories"]
    ]
    return parts | {"histories": histories, "asked": asked}


def _whole(template: str, parts: Mapping[str, Any]) -> str:
    data = {name: part for name, part in parts.items() if name not in _TEXTS}
    data["digests"] = _digests(parts)
    return page.template(template).render(parts=parts, data=page.to_json(data), is_live=True)


def _news(parts: Mapping[str, Any]) -> flask.Response:
    """The parts whose digests the page does not have."""
    held, digests = flask.request.args.get("have", "").split(","), _digests(parts)
    changed = [name for name in parts if digests[name] not in held]
    news = {
        "texts": {name: parts[name] for name in changed if name in _TEXTS},
        "parts": {name: parts[name] for name in changed if name not in _TEXTS},
        "digests": digests,
    }
    return flask.Response(page.to_json(news), mimetype="application/json")


def _digests(parts: Mapping[str, Any]) -> dict[str, str]:
    return {x[0]: hashlib.sha256(ascii(x).encode()).hexdigest()[:12] for x in parts.items()}


def _refusal(error: Exception) -> flask.Response:
    status = 404 if isinstance(error, RunNotFound) else 503
    return flask.Response(printable(error), status, mimetype="text/plain")


def _with_headers(response: flask.Response) -> flask.Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
