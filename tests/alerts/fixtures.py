import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from secrets import token_hex

import pytest


class Webhook(ThreadingHTTPServer):
    """Keeps what is posted. It first answers with each of `refusals`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.posts, self.refusals, self.secret = [], [], token_hex(8)
        self.url = f"json://127.0.0.1:{self.server_port}/{self.secret}"

    @property
    def titles(self):
        return [post["title"].removeprefix("smhook: ") for post in self.posts]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.refusals.pop() if self.server.refusals else 200
        self.server.posts += [post] * (status == 200)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def silent_url():
    """Of a server that takes a connection and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"json://127.0.0.1:{server.getsockname()[1]}/silent"
