"""Simulated ranks that report to a real collector and journal."""

import contextlib

from forge_ray import runs
from forge_ray.config import Job, Metrics, Run, Train
from forge_ray.metrics.hub.collector import Collector
from forge_ray.metrics.reports import Batch, StepReport, Worker, make_event
from forge_ray.metrics.trackers.base import Tracker, run_info
from forge_ray.metrics.trackers.follow import Follower
from forge_ray.storage import Folder

BEGAN = 1_700_000_000.0
OWN_LOOP = {"own_loop": {"steps": None, "config": {}}}


def submit(storage, name="run", steps=1000, record=None, **metrics):
    settings = Metrics(**{"enable_mlflow": False} | metrics)
    job = Job(run=Run(name=name, storage=str(storage)), train=Train(steps=steps), metrics=settings)
    return runs.submit(Folder(job.run_uri), {"config": job.model_dump(mode="json"), **(record or {})})


def worker(rank=0, world_size=1, attempt=0, **changes):
    usual = Worker(
        attempt, rank, world_size, 100 + rank, f"node{rank}", f"host{rank}", "CPU", 1.0, "measured", 1e9
    )
    return usual._replace(**changes)


def loss_at(step):
    return 1 + 1 / step


class Simulation:
    """Steps take a second of a made-up clock."""

    def __init__(self, submission, now=BEGAN, on_spike=None):
        self.submission, self.run, self.now = submission, submission.run, now
        self.lines, self._counts = [], {}
        self.collector = Collector(submission, lambda _, line: self.lines.append(line), on_spike)

    def batches(self, steps, world_size=2, attempt=0, sample=None, **changes):
        reports = []
        for step in steps:
            number = self._counts[attempt] = self._counts.get(attempt, -1) + 1
            report = StepReport(
                number, step, 120 // world_size, loss_at(step), self.now, self.now + 1, 0.5, 1e-3
            )
            reports.append(report._replace(**changes))
            self.now += 1
        return [
            Batch(worker(rank, world_size, attempt), reports, sample or {}, True)
            for rank in range(world_size)
        ]

    def train(self, steps, **options):
        self.store(self.batches(steps, **options))

    def store(self, batches):
        for stored in [self.collector.receive(batch) for batch in batches]:
            stored.result(60)

    def event(self, kind, message="", **fields):
        self.collector.event(make_event(kind, message, time=self.now, **fields)).result(60)


class Recorded(Tracker):
    """A tracker that keeps its rows in the run's folder."""

    def log(self, rows):
        earlier = self.run.folder.read_json("recorded.json") or {"rows": []}
        self.run.folder.write_json("recorded.json", {"rows": earlier["rows"] + rows})

    @staticmethod
    def rows_of(simulation):
        assert Follower("tests.support.watching:Recorded", run_info(simulation.submission), print).catch_up()
        return simulation.run.read_json("recorded.json")["rows"]


@contextlib.contextmanager
def simulated(storage, state="finished", now=BEGAN, **options):
    simulation = Simulation(submit(storage, **options), now)
    try:
        yield simulation
    finally:
        assert simulation.collector.close(60)
        simulation.submission.end(state)
