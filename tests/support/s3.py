"""A real S3 server, SeaweedFS, that a test can stop and start again."""

import contextlib
import os
import re
import shutil
import socket
import threading
from unittest import mock

import pytest

from forge_ray import storage
from tests.support.servers import program, running, wait_for

BUCKET = "forge"
PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3Server:
    def __init__(self, folder):
        self._folder, self._stack = folder, contextlib.ExitStack()
        with contextlib.ExitStack() as probes:  # held together, so that no two are the same
            sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            self._ports = {flag: each.getsockname()[1] for flag, each in zip(PORTS, sockets, strict=True)}
        self.uri = f"s3://{BUCKET}"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        # Given its old state, the master waits 15 s for an election. The volumes tell it all it needs.
        shutil.rmtree(self._folder / f"m{self._ports['-master.port']}", ignore_errors=True)
        command = [
            *(
                program("weed"),
                "server",
                "-s3",
                f"-dir={self._folder}",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
            ),
            *("-volume.max=100", "-master.volumeSizeLimitMB=1024", "-volume.preStopSeconds=0"),
            *("-master.telemetry=false", "-s3.port.iceberg=0"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        log = self._folder / "weed.log"
        process = self._stack.enter_context(
            running(command, log, cwd=self._folder, env=os.environ | self.env)
        )

        def is_ready():
            assert process.poll() is None, log.read_text()[-2000:]
            return self._takes_writes()

        wait_for(is_ready, "SeaweedFS")

    def stop(self):
        """With SIGKILL, as in a crash."""
        self._stack.close()

    def _takes_writes(self):
        from pyarrow import fs

        try:
            client = fs.S3FileSystem(
                endpoint_override=self.env["AWS_ENDPOINT_URL"],
                allow_bucket_creation=True,
                retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
            )
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"ready" * 1000)
        except OSError:
            return False
        return True


class Relay:
    """Stands before the server, notes each request's first line, and can hold or cut a connection."""

    def __init__(self, server):
        self.requests = []
        self.before_request = lambda _line: None  # may wait, or raise OSError
        self._target = ("127.0.0.1", int(server.env["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with source, contextlib.suppress(OSError):
            try:
                while data := source.recv(2**20):
                    if line := re.match(rb"([A-Z]+ /\S*) HTTP/1.1\r\n", data):
                        self.requests.append(line[1].decode())
                        self.before_request(line[1].decode())
                    target.sendall(data)
            finally:
                target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def relayed(server):
    """AWS_ENDPOINT_URL stays set, and must lose to AWS_ENDPOINT_URL_S3."""
    with (
        contextlib.closing(Relay(server)) as relay,
        mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=relay.url),
    ):
        storage._filesystem.cache_clear()
        try:
            yield relay
        finally:
            storage._filesystem.cache_clear()


@contextlib.contextmanager
def s3_server(folder):
    """This process and its children reach the server through s3://forge/... while it lasts."""
    server = S3Server(folder)
    with mock.patch.dict(os.environ, server.env):
        storage._filesystem.cache_clear()
        try:
            server.start()
            yield server
        finally:
            server.stop()
            storage._filesystem.cache_clear()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """Import this into a test module to use it."""
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server
