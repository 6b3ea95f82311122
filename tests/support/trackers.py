"""A real MLflow server, and a stand-in for W&B's, both of which can go down and hang."""

import contextlib
import gzip
import json
import os
import signal
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from tests.support.servers import free_port, running, wait_for

WANDB_KEY = "c0ffee" * 6 + "abcd"


class MLflowServer(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._port = folder, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--port", self._port, "--workers", 1]
        command += ["--backend-store-uri", f"sqlite:///{self._folder}/server.db"]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
        env.pop("MLFLOW_TRACKING_URI", None)
        self._process = self.enter_context(
            running(command, self._folder / "mlflow.log", cwd=self._folder, env=env)
        )
        wait_for(self._is_healthy, "the MLflow server")

    def kill(self):
        self.close()

    def hang(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def call(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/api/2.0/mlflow/{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def runs(self, name):
        ids = [
            each["experiment_id"]
            for each in self.call("experiments/search", {"max_results": 99})["experiments"]
        ]
        found = self.call("runs/search", {"experiment_ids": ids}).get("runs", [])
        return [run for run in found if run["info"]["run_name"] == name]

    def points(self, name, metric="train/loss"):
        """Step and value of every point, repeats included."""
        points = []
        for run in self.runs(name):
            query = f"run_id={run['info']['run_id']}&metric_key={quote(metric)}&max_results=25000"
            points += self.call(f"metrics/get-history?{query}").get("metrics", [])
        return sorted((int(point["step"]), point["value"]) for point in points)

    def _is_healthy(self):
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
            return True


class WandbServer:
    """Speaks as much of W&B's private protocol as the client needs to create, resume and fill a run."""

    def __init__(self):
        self._port = free_port()
        self.env = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self._port}",
            "WANDB_API_KEY": WANDB_KEY,
            "WANDB_MODE": "online",
        }
        self.run_ids, self.config, self.summary, self.exit_codes, self.bodies = set(), {}, {}, [], []
        self.created = {}  # what the client last said of its run
        self.refusal = None  # a status and a message, for each attempt to create a run
        self._lines = {}  # by offset, as the real service keeps a file
        self._awake = threading.Event()
        self._server = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                outer._awake.wait()
                if self.server is not outer._server:
                    return
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                outer.bodies.append(body)
                answer = outer._stream if self.path.endswith("file_stream") else outer._graphql
                status, message = (b"upsertBucket" in body and outer.refusal) or (200, None)
                reply = {"errors": [{"message": message}]}
                if not message:
                    reply = answer(json.loads(body)) if self.command == "POST" else {}
                reply = json.dumps(reply).encode()
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(reply)))
                    self.end_headers()
                    self.wfile.write(reply)

            do_PUT = do_POST

            def log_message(self, *_):
                pass

        self._awake.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def kill(self):
        server, self._server = self._server, None
        self._awake.set()
        if server:
            server.shutdown()
            server.server_close()

    def hang(self):
        self._awake.clear()

    def thaw(self):
        self._awake.set()

    def points(self, _name, metric="train/loss"):
        rows = [json.loads(line) for _, line in sorted(self._lines.items())]
        return [(row["_step"], row[metric]) for row in rows if metric in row]

    def _stream(self, body):
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            self._lines.update(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            self.summary = json.loads(summary["content"][-1])
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])
        return {}

    def _graphql(self, body):
        query, variables = body["query"], body.get("variables") or {}
        project = {"name": variables.get("project") or "forge-ray", "entity": {"name": "team"}}
        if "upsertBucket" in query:
            self.run_ids.add(variables["name"])
            self.created |= {name: value for name, value in variables.items() if value}
            self.config = json.loads(variables.get("config") or "{}") or self.config
            bucket = {"id": "1", "name": variables["name"], "displayName": "run", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self._lines)}}}}
        if "RunResumeStatus" in query and variables["name"] in self.run_ids:
            bucket = {
                "name": variables["name"],
                "historyLineCount": len(self._lines),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([self._lines[max(self._lines)]] if self._lines else []),
                "eventsTail": "[]",
                "summaryMetrics": json.dumps(self.summary),
                "config": json.dumps(self.config),
                "wandbConfig": '{"t": 1}',
            }
            return {"data": {"model": project | {"bucket": bucket}}}
        if "createRunFiles" in query:
            upload = f"{self.env['WANDB_BASE_URL']}/upload"
            files = [{"name": name, "uploadUrl": upload} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        return {"data": {}}
