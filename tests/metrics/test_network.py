"""Time on the network, bytes sent and work at risk, from the ranks' reports to what a user reads."""

from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest

from forge_ray.commands.report import report
from forge_ray.commands.status import status, status_text
from forge_ray.metrics.history import events, history, timeline
from forge_ray.metrics.journal import wall_time
from forge_ray.metrics.worker.reporter import Reporter
from forge_ray.profiling.sampler import HostTraffic
from tests.support.servers import wait_for
from tests.support.watching import Recorded, simulated, worker

GIB = 2**30
SLOW = {"exchange_sec": 0.5, "sent_bytes": 500_000_000}


def about_the_network(row):
    return {name: value for name, value in row.items() if "network" in name or "sent" in name}


def spent(run):
    return wall_time.wall_time(timeline(run, wall_time.COLUMNS))


def page_of(run, tmp_path):
    report(run, tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def test_the_last_rank_times_the_network_and_the_busiest_node_counts(tmp_path):
    nodes, waits, sent = "aab", (0.8, 0.2, 0.7), (GIB, GIB, 3 * GIB // 2)
    with simulated(tmp_path) as simulation:
        send = simulation.collector.receive
        ranks = [Reporter(worker(rank, 3, node_id=nodes[rank]), send, dict) for rank in range(3)]
        for rank, wait, count in zip(ranks, waits, sent, strict=True):
            for step in range(1, 11):
                rank.step(step, started=step, ended=step + 1, exchange_sec=wait, sent_bytes=count)
        for rank in ranks:
            assert rank.flush(60)
            rank.close()
    assert about_the_network(Recorded.rows_of(simulation)[-1]) == pytest.approx(
        {
            "time/network_sec": 0.2,
            "time/network_share": 0.2,
            "smoothed/network_share": 0.2,
            "cluster/sent_gb": 2,
            "cluster/network_gbit_per_sec": 2 * GIB * 8 / 0.2 / 1e9,
            "cluster/network_bound": 0,
        }
    )
    assert [spent(simulation.run)[cause] for cause in ("Training", "Waiting for the network")] == (
        pytest.approx([8, 2])
    )
    text = status_text(status(simulation.run))
    assert "network 0.200s a step (20%), in which the busiest node sends 2.0 GiB at 85.9 Gbit/s" in text
    assert "bound by" not in text + page_of(simulation.run, tmp_path)


def test_what_was_not_measured_between_nodes_is_absent(tmp_path):
    with simulated(tmp_path, log_interval=1) as simulation:
        simulation.train([1])
        simulation.train([2], exchange_sec=float("nan"), sent_bytes=1)
        survivor, _ = simulation.batches([3], **SLOW)
        one_node = [
            batch._replace(worker=batch.worker._replace(node_id="only"))
            for batch in simulation.batches([4], attempt=1, **SLOW)
        ]
        simulation.store([survivor, *one_node])
    assert [about_the_network(row) for row in history(simulation.run)] == [{}] * 4
    assert "Waiting for the network" not in spent(simulation.run)


def test_a_bound_run_says_so_once_for_each_size_of_group(tmp_path):
    with simulated(tmp_path) as simulation:
        simulation.event("layout", "Two replicas.")
        simulation.train(range(1, 31), **SLOW)
        simulation.train(range(31, 51), attempt=1, **SLOW)
        simulation.event("layout", "Three replicas.")
        simulation.event("regroup", "From the replica in memory.", step=50, attempt=2, source="replica")
        simulation.train(range(51, 71), attempt=2, world_size=3, **SLOW)
    told = sorted(
        (each for each in events(simulation.run) if each["kind"] == "network"), key=lambda e: e["step"]
    )
    assert [each["step"] for each in told] == [10, 60]
    advice = told[-1]["message"]
    assert all(words in advice for words in ("50% of a step", "8 Gbit/s", "train.global_batch"))
    assert advice in status_text(status(simulation.run)).splitlines()
    page = page_of(simulation.run, tmp_path)
    assert f'<p class="advice">{advice}</p>' in page and "Waiting for the network <b>50.0%" in page
    assert "<br>Three replicas." in page and "From the replica in memory." in page
    assert "0 steps undone" in page


def test_only_a_lasting_share_begins_or_ends_being_bound(tmp_path):
    with simulated(tmp_path, window=10) as simulation:
        simulation.train(range(1, 5), **SLOW | {"exchange_sec": 0.95})
        simulation.train(range(5, 11), **SLOW | {"exchange_sec": 0.1})
        for first, wait in ((11, 0.28), (21, 0.35), (31, 0.28), (41, 0.2)):
            simulation.train(range(first, first + 10), **SLOW | {"exchange_sec": wait})
        simulation.train(range(51, 61), attempt=1)
    assert [row.get("cluster/network_bound") for row in history(simulation.run)] == [0, 0, 1, 1, 0, None]


def test_work_at_risk_is_fresh_and_a_snapshots_age_ends_with_the_snapshots(tmp_path):
    def shown(step, attempt, **ages):
        simulation.train([step], attempt=attempt, extra={f"cluster/{name}_sec": ages[name] for name in ages})
        wait_for(lambda: status(simulation.run)["step"] == step, "the summary")
        return status_text(status(simulation.run) | {"last_step_time": None})

    with simulated(tmp_path) as simulation, simulation.submission.renewing():
        text = shown(10, 0, snapshot_age=80.0, checkpoint_age=300.0, work_at_risk=80.0)
        assert "newest snapshot 1m 20s old" in text and "a lost node would undo 1m 20s of work" in text
        text = shown(11, 1, checkpoint_age=301.0, work_at_risk=0.0)
        assert "\nnewest checkpoint 5m 01s old, a lost node would undo no finished step" in text
        assert "cluster/snapshot_age_sec" not in simulation.collector.summary()["metrics"]


def test_a_journal_from_before_the_networks_column_opens(tmp_path):
    with simulated(tmp_path) as simulation:
        simulation.train(range(1, 11))
    segments = [path for path in tmp_path.rglob("*.parquet") if "network_sec" in pq.read_schema(path).names]
    for path in segments:
        pq.write_table(pq.read_table(path).drop_columns("network_sec"), path)
    assert segments and spent(simulation.run)["Training"] == 10
    assert "Waiting for the network" not in page_of(simulation.run, tmp_path)


def test_a_hosts_traffic_is_its_busiest_interfaces_over_the_last_minute(monkeypatch):
    sent, now = {"lo": 0, "bond0": 5 * GIB, "eth0": GIB}, 0
    monkeypatch.setattr(
        psutil, "net_io_counters", lambda pernic: {n: SimpleNamespace(bytes_sent=sent[n]) for n in sent}
    )
    traffic = HostTraffic(lambda: now)
    for gibs in (60, 10, 20):
        now += 30
        for name, factor in (("lo", 100), ("bond0", 2), ("eth0", 1)):
            sent[name] += factor * gibs * GIB // 2
        reading = traffic.read()
    assert reading == pytest.approx({"host/sent_total_gb": 90, "host/sent_gbit_per_sec": 4 * GIB / 1e9})
    del sent["bond0"], sent["eth0"]
    assert traffic.read() == {}
