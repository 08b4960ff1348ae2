"""An HTTP proxy in front of the test server, which counts requests and injects faults."""

import contextlib
import http.client
import http.server
import threading
from typing import NamedTuple


class Answer(NamedTuple):
    status: int
    body: bytes


def refusal(status, code):
    return Answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


SLOW_DOWN = refusal(503, "SlowDown")
#: What AWS documents as passing trouble, and what a network adds.
PASSING = (
    SLOW_DOWN,
    refusal(500, "InternalError"),
    refusal(400, "RequestTimeout"),
    "reset",
    "lose",
)


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    sent: int
    received: int

    @property
    def is_listing(self):
        return "list-type=" in self.path


class Proxy(http.server.ThreadingHTTPServer):
    """Set `fault` to one of FAULTS, an Answer, None, or a function from method and path to one.

    "error" answers 503. "reset" drops the connection. "hang" says nothing until the fault is
    changed. "lose" passes the request on and drops the answer; "cut" drops its second half.
    """

    FAULTS = ("error", "reset", "hang", "lose")
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        #: The requests that reached the server.
        self.requests = []
        self.fault = None
        self.delay = 0.0
        self.keeps_connections = True
        self.most_at_once = self._at_once = 0
        self._counting = threading.Lock()
        self.stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def fail(self, faults, when=lambda method, path: True):
        """Give these faults, in turn, to the requests that `when` picks. Returns those to come."""
        waiting = list(faults)
        self.fault = lambda *request: waiting.pop(0) if when(*request) and waiting else None
        return waiting

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    @contextlib.contextmanager
    def counting(self):
        with self._counting:
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            yield
        finally:
            with self._counting:
                self._at_once -= 1


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        proxy = self.server
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        setting = proxy.fault
        fault = setting(self.command, self.path) if callable(setting) else setting
        while fault == "hang" and proxy.fault is setting and not proxy.stopped.wait(0.05):
            pass
        if fault == "error":
            fault = refusal(503, "ServiceUnavailable")
        if isinstance(fault, Answer):
            self._answer(fault.status, [("Content-Length", len(fault.body))], fault.body)
        elif fault in ("reset", "hang") or len(body) < length:
            self.close_connection = True
        else:
            status, headers, data = self._ask_upstream(body)
            if fault != "lose":
                self._answer(status, headers, data[: len(data) // 2] if fault == "cut" else data)
            self.close_connection |= fault in ("lose", "cut")

    def _ask_upstream(self, body):
        proxy = self.server
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port, timeout=120)
        with proxy.counting(), contextlib.closing(upstream):
            proxy.stopped.wait(proxy.delay)
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        wanted = self.headers.get("Range")
        proxy.requests.append(Request(self.command, self.path, wanted, len(body), len(data)))
        kept = [x for x in response.getheaders() if x[0] not in ("Transfer-Encoding", "Connection")]
        if response.getheader("Content-Length") is None:
            kept.append(("Content-Length", len(data)))
        return response.status, kept, data

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if not self.server.keeps_connections:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _relay
