"""gcp-storage-emulator, which Arrow's real GCS client reaches with anonymous credentials."""

import contextlib
import functools
import http.server
import importlib.util
import logging
import os
import sys
import threading
from unittest import mock

import pytest

from forge_ray import storage
from tests.support.servers import CHECKOUT, free_port, is_listening, missing, running, wait_for

BUCKET = "forge"


class GcsServer:
    def __init__(self, port):
        self.uri, self.url = f"gs://{BUCKET}", f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    """Import this into a test module. That process and its children then reach gs://forge/..."""
    if not importlib.util.find_spec("gcp_storage_emulator"):
        missing("gcp-storage-emulator is not installed")
    port, log = free_port(), tmp_path_factory.mktemp("gcs") / "log"
    server = GcsServer(port)
    with (
        running([sys.executable, "-m", __name__, port], log, cwd=CHECKOUT),
        mock.patch.dict(os.environ, STORAGE_EMULATOR_HOST=server.url),
    ):
        wait_for(lambda: is_listening(port), "the GCS emulator")
        storage._filesystem.cache_clear()
        yield server
    storage._filesystem.cache_clear()


def serve(port):
    """The emulator serves one connection at a time, and Arrow leaves downloads unread while it makes others.

    So each connection gets a thread, and only the emulator's work on its objects takes turns.
    """
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import buckets
    from gcp_storage_emulator.storage import Storage

    turn = threading.Lock()

    def in_turn(handle, request, *rest):
        _ = request.data  # a slow upload must not hold the turn
        with turn:
            handle(request, *rest)

    for _, handlers in server.HANDLERS:
        handlers.update({method: functools.partial(in_turn, each) for method, each in handlers.items()})
    logging.disable(logging.ERROR)
    objects = Storage(use_memory_fs=True)
    buckets.create_bucket(BUCKET, objects)
    objects.buckets[BUCKET]["softDeletePolicy"] = {"retentionDurationSeconds": 0}
    objects._write_config_to_file = lambda: None  # it would list every object again at every write

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            with contextlib.suppress(ConnectionError):
                raise

    Server(("127.0.0.1", port), functools.partial(server.RequestHandler, objects)).serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
