"""What a job would take on one group of GPUs: memory, time and money, and the setting that helps most."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from forge_ray.commands.planning.hardware import Hardware
from forge_ray.config import Job
from forge_ray.config.parse import Settings, to_assignment, updated
from forge_ray.errors import BadInput
from forge_ray.metrics.hub.network import BOUND_SHARE
from forge_ray.metrics.lines import size
from forge_ray.train.layout import Layout, choose_layout
from forge_ray.train.memory import snapshot_bytes, staging_bytes

WORTHWHILE_SAVING = 0.05
# A still larger batch would change how the model learns.
MOST_TOKENS_ADVISED = 2**22
LEFT_TO_US = ("sharding", "reshard", "micro_batch", "activation_checkpointing")


@dataclass(frozen=True)
class Forecast:
    job: Job
    hardware: Hardware
    count: int  # of workers
    per_node: int
    first_step: int = 0

    def lines(self) -> Iterator[str]:
        try:
            layout = self._layout(self.job, self.count)
        except BadInput as refusal:
            yield str(refusal)
            return
        yield layout.explanation
        yield self._memory(layout)
        if not layout.step_seconds:
            yield "No float32 peak is listed for this GPU. Set metrics.peak_tflops to get times and costs."
            return
        steps, share = self.job.train.steps - self.first_step, layout.network_seconds / layout.step_seconds
        hours = steps * layout.step_seconds / 3600
        bill = self._bill(hours, self.count)
        yield f"A step takes {_figure(layout.step_seconds)} s, and {steps:,} steps take {bill}."
        if share > BOUND_SHARE:
            yield f"The job is bound by the network, which takes {share:.0%} of a step."
        else:
            yield f"The job is bound by its GPUs, which compute for {1 - share:.0%} of a step."
        yield self._advice(hours)

    def _layout(self, job: Job, count: int) -> Layout:
        in_bf16 = job.train.dtype != "float32"
        workers = self.hardware.workers(count, self.hardware.gpus_per_node or self.per_node, in_bf16=in_bf16)
        return choose_layout(job, workers, self.hardware.gbit, self.hardware.mfu)

    def _memory(self, layout: Layout) -> str:
        job, shards = self.job, [len(each.ranks) for each in layout.replicas]
        buffers = staging_bytes(job, min(shards), len(shards))
        snapshots = snapshot_bytes(job, min(shards), len(shards), -(-self.count // self.per_node))
        return (
            f"It fits, in {size(layout.device_bytes)} of each GPU. On the host, each GPU needs "
            f"{size(buffers)} of buffers and {size(snapshots) if snapshots else 'none'} of the object store."
        )

    def _bill(self, hours: float, count: int) -> str:
        price = self.hardware.price
        cost = "" if price is None else f" and costs {hours * count * price:,.2f}"
        return f"{_figure(hours)} hours, which is {_figure(hours * count)} GPU-hours{cost}"

    def _advice(self, hours: float) -> str:
        outcomes = []
        for change in self._changes():
            with suppress(BadInput):
                job, count = updated(self.job, change), change.get("cluster.max_workers", self.count)
                seconds = (job.train.steps - self.first_step) * (self._layout(job, count).step_seconds or 0)
                outcomes.append((seconds / 3600, count, change))
        better = [each for each in outcomes if each[0] < hours * (1 - WORTHWHILE_SAVING)]
        if not better:
            return "No single setting would make it much faster."
        # What needs no more GPUs comes first, since it also costs less.
        hours, count, change = min(better, key=lambda each: (each[1] > self.count, each[0]))
        settings = " ".join(to_assignment(*each) for each in change.items())
        return f"{settings} would help most. It would take {self._bill(hours, count)}."

    def _changes(self) -> Iterator[Settings]:
        train, usual = self.job.train, Job().train
        for name in LEFT_TO_US:
            if getattr(train, name) != getattr(usual, name):
                yield {f"train.{name}": getattr(usual, name)}
        if not self.first_step:  # a run keeps its batch
            for factor in (4, 2):
                batch, steps = factor * train.global_batch, -(-train.steps // factor)
                is_sound = steps >= self.job.optimizer.warmup_steps
                if is_sound and batch * self.job.data.seq_len <= MOST_TOKENS_ADVISED:
                    yield {"train.global_batch": batch, "train.steps": steps}
        for count in (self.per_node, 2 * self.count) if self.count == self.job.most_workers else ():
            if self.job.cluster.min_workers <= count <= train.global_batch * train.context_parallel:
                yield {"cluster.max_workers": count}


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
