"""A real S3 server on loopback: SeaweedFS, started here unless one is already running.

SMHOOK_TEST_WEED names another `weed` binary. SMHOOK_TEST_S3_ENDPOINT names a running server on
loopback that accepts KEY and SECRET, and lets them create a bucket.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.parse
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

KEY, SECRET = "made-up-key", "made-up-secret"
READ_ONLY_KEY = "made-up-reader"
_INSTALLED = Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed"
_GRPC_OFFSET = 10_000


class Server:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.port = urllib.parse.urlsplit(endpoint).port
        self.bucket = f"smhook-{secrets.token_hex(4)}"
        self.client = botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def new_run(self):
        return f"s3://{self.bucket}/runs/{secrets.token_hex(4)}"

    def environment(self, endpoint=None):
        return {
            "AWS_ENDPOINT_URL": endpoint or self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def wait_until_writable(self, has_exited=lambda: False):
        deadline = time.monotonic() + 180
        while True:
            try:
                if self.bucket not in self.buckets():
                    self.client.create_bucket(Bucket=self.bucket)
                self.client.put_object(Bucket=self.bucket, Key="ready", Body=bytes(1 << 16))
                return
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if has_exited() or time.monotonic() > deadline:
                    raise
                time.sleep(0.25)

    def buckets(self):
        return [bucket["Name"] for bucket in self.client.list_buckets()["Buckets"]]


@contextlib.contextmanager
def running():
    if endpoint := os.environ.get("SMHOOK_TEST_S3_ENDPOINT"):
        if urllib.parse.urlsplit(endpoint).hostname not in ("127.0.0.1", "localhost"):
            raise RuntimeError(f"SMHOOK_TEST_S3_ENDPOINT must be on loopback, not {endpoint}.")
        server = Server(endpoint)
        server.wait_until_writable()
        yield server
        return
    with tempfile.TemporaryDirectory(prefix="smhook-weed-") as folder:
        ports = _free_ports(4)
        with open(Path(folder, "log"), "w") as log:
            process = subprocess.Popen(_command(folder, ports), stdout=log, stderr=log, cwd=folder)
        try:
            server = Server(f"http://127.0.0.1:{ports[0]}")
            try:
                server.wait_until_writable(lambda: process.poll() is not None)
            except Exception as error:
                said = Path(folder, "log").read_text()[-2000:]
                raise RuntimeError(f"SeaweedFS did not start:\n{said}") from error
            yield server
        finally:
            process.kill()
            process.wait()


def _command(folder, ports):
    weed = os.environ.get("SMHOOK_TEST_WEED") or shutil.which(_INSTALLED) or shutil.which("weed")
    if weed is None:
        raise RuntimeError("SeaweedFS is missing: run ci/test, or set SMHOOK_TEST_WEED.")
    rights = {KEY: ["Admin", "Read", "Write", "List"], READ_ONLY_KEY: ["Read", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in rights.items()
    ]
    config = Path(folder, "s3.json")
    config.write_text(json.dumps({"identities": identities}))
    services = ("s3", "master", "volume", "filer")
    return [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=0"),
        *("-s3", f"-s3.config={config}", "-s3.port.iceberg=0"),
        *(f"-{service}.port={port}" for service, port in zip(services, ports, strict=True)),
    ]


def _free_ports(count):
    """Each has its gRPC twin free too, and both lie below the ports that clients are given."""
    ports = set()
    while len(ports) < count:
        port = 12_000 + secrets.randbelow(_GRPC_OFFSET)
        with contextlib.suppress(OSError), socket.socket() as one, socket.socket() as twin:
            one.bind(("127.0.0.1", port))
            twin.bind(("127.0.0.1", port + _GRPC_OFFSET))
            ports.add(port)
    return sorted(ports)
