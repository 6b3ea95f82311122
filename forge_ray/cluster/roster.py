"""Who may train: checks each newcomer, warms it up, and keeps bad devices on the bench."""

import time
from dataclasses import dataclass

from ray.exceptions import RayError

from forge_ray.checkpoint.catalog import LastSave
from forge_ray.cluster import nodes
from forge_ray.cluster.hub import Hub
from forge_ray.cluster.keeper import Keepers
from forge_ray.cluster.messages import Failure
from forge_ray.cluster.offenders import Offenders
from forge_ray.cluster.pool import Member, Pool
from forge_ray.config import Job
from forge_ray.errors import BadInput, ForgeError
from forge_ray.runs import Submission
from forge_ray.train.machine import Machine

DRAIN_POLL_SECONDS = 0.25
IDLE_SILENCE_SECONDS = 120
FAILED_STARTS_OF_A_BUG = 3


@dataclass(frozen=True)
class Assignment:
    """What the driver hands over."""

    job: Job
    submission: Submission
    hub: Hub
    need: nodes.Need
    shared_paths: list[str]
    last_save: LastSave


class Roster:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._job, self._event = assignment, assignment.job, assignment.hub.event
        self.pool = Pool(self._job, assignment.need, assignment.shared_paths)
        self._fitted: dict[bool, Job] = {}  # by whether a GPU's lack of bf16 sets the dtype
        self.keepers = Keepers()
        self.offenders = Offenders(assignment.submission.run)
        self.suspect: str | None = None
        self.draining: set[str] = set()
        self.node_arrivals: dict[str, float] = {}
        self.has_trained = False
        self._next_drain_poll = 0.0
        self._failed_starts = 0
        self._announced: set[str] = set()

    def listen(self, timeout: float) -> None:
        for newcomer in self.pool.listen(timeout, self._on_death):
            if not newcomer.is_gone:
                self._admit(newcomer)
        if time.monotonic() >= self._next_drain_poll:
            self.draining = nodes.draining()
            self._next_drain_poll = time.monotonic() + DRAIN_POLL_SECONDS

    def recruit(self, seated: set[Member]) -> None:
        """Let go of the useless, warm up the wanted, and ask for more."""
        for member in self.pool.arrived:
            if member in seated:
                continue
            if member.machine.node_id in self.draining or member.silence > IDLE_SILENCE_SECONDS:
                self.pool.dismiss(member)
            elif not member.status.is_warm and isinstance(failure := member.status.outcome, Failure):
                self.pool.dismiss(member)
                self._failed_to_start(member.machine, failure.final or failure.traceback)
            elif not member.is_gone and all(
                each.machine.node_id != member.machine.node_id for each in seated
            ):
                self._bar_if_too_old(member.machine)
        wanted = self.wanted()
        for member in wanted:
            if not member.was_told_to_warm_up:
                member.was_told_to_warm_up = True
                given = self._assignment
                member.actor.warm_up.remote(self._job_for(member.machine), given.submission, given.hub)
        self.pool.ask(benched=sum(not self._is_usable(member) for member in self.pool.arrived))

    def wanted(self) -> list[Member]:
        """The trusted, and as many of the others as it takes to reach min_workers."""
        cluster = self._job.cluster
        allowed = [
            member
            for member in self.pool.arrived
            if member.machine.node_id not in self.draining
            and not member.machine.is_named_in(cluster.exclude)
            and self._has_the_dtype(member.machine)
        ]
        trusted = [member for member in allowed if self._is_trusted(member)]
        reserve = [member for member in allowed if not self._is_trusted(member)]
        trusted.sort(key=lambda member: not member.status.is_warm)
        return trusted[: self._job.most_workers] + reserve[: max(0, cluster.min_workers - len(trusted))]

    def is_ready(self, member: Member) -> bool:
        return member.is_idle and (
            not self._job.checkpoint.snapshots or self.keepers.has_started(member.machine.node_id)
        )

    def blame(self, machine: Machine, what: str) -> None:
        self.offenders.add(machine, what)
        self._announce_if_shunned(machine)

    def _is_trusted(self, member: Member) -> bool:
        machine = member.machine
        named = machine.is_named_in(self._job.cluster.exclude)
        return not (named or machine.device == self.suspect or self.offenders.shuns(machine))

    def _is_usable(self, member: Member) -> bool:
        return self._is_trusted(member) and self._has_the_dtype(member.machine)

    def _job_for(self, machine: Machine) -> Job:
        return self._fitted.get(self._falls_back_to_float32(machine), self._job)

    def _falls_back_to_float32(self, machine: Machine) -> bool:
        return machine.lacks_bf16 and self._job.train.dtype == "auto"

    def _has_the_dtype(self, machine: Machine) -> bool:
        """A group has one dtype. Left open, it is bf16, or float32 while the run has GPUs without."""
        if not machine.gpu_name or self._job.train.dtype != "auto":
            return True
        uses_bf16 = self._assignment.need.bf16 or all(each.machine.has_bf16 for each in self.pool.arrived)
        return machine.has_bf16 == uses_bf16

    def _choose_dtype(self) -> None:
        """The run turns to bf16, for good, once the GPUs that have it can carry it alone."""
        need, cluster = self._assignment.need, self._job.cluster
        machines = [
            each.machine for each in self.pool.arrived if not each.machine.is_named_in(cluster.exclude)
        ]
        newer = sum(machine.has_bf16 for machine in machines)
        need.bf16 |= newer >= cluster.min_workers
        if newer and not need.bf16 and any(map(self._falls_back_to_float32, machines)):
            message = (
                f"{newer} GPU(s) with bf16 stay idle until there are cluster.min_workers of them. "
                "To use them together with the older ones, start a run with train.dtype=float32."
            )
            self._event("notice", message)

    def _bar_if_too_old(self, machine: Machine) -> bool:
        if is_too_old := self._falls_back_to_float32(machine) and self._assignment.need.bf16:
            message = (
                f"Leaving out {machine}: a {machine.gpu_name} has no bf16, and would hold the other GPUs to "
                "float32. To use all of them, start a run with train.dtype=float32."
            )
            self._event("excluded", message, node_id=machine.node_id)
            self.pool.bar(machine.node_id)
        return is_too_old

    def _admit(self, member: Member) -> None:
        machine = member.machine
        if machine.node_is_named_in(self._job.cluster.exclude):
            self._event("excluded", f"Leaving out {machine}, which cluster.exclude names.")
            return self.pool.bar(machine.node_id)
        if (resources := nodes.node_resources().get(machine.node_id)) is None:
            return self.pool.dismiss(member)
        need, is_first = self._assignment.need, not self.node_arrivals
        if is_first and not need.gpus and nodes.wants_gpus(resources):
            # The cluster had no GPU node when the job came, and has answered our request with one.
            need.gpus = 1
            return self.pool.release()
        if self._bar_if_too_old(machine):
            return None
        try:
            # The first arrival fixes the micro-batch, so that no later group compiles again.
            job = nodes.fit_on_node(self._job_for(machine), need, machine, resources)
        except BadInput as problem:
            return self._failed_to_start(machine, problem)
        self._fitted[self._falls_back_to_float32(machine)] = job
        self._choose_dtype()
        self.node_arrivals.setdefault(machine.node_id, time.monotonic())
        if self._job.checkpoint.snapshots:
            self.keepers.ensure(machine.node_id, resources.get("object_store_memory", 0))
        return self._announce_if_shunned(machine)

    def _on_death(self, member: Member, error: RayError) -> None:
        if member.attempt or getattr(error, "preempted", False):
            return  # a group's faults are the supervisor's to judge
        if not member.greeting:
            self._failed_to_start(None, str(error))
        elif (node := member.machine.node_id) not in self.draining and not nodes.unreachable({node}):
            self._failed_to_start(member.machine, f"{error}\nThe worker died while warming up.")

    def _failed_to_start(self, machine: Machine | None, problem: ForgeError | str) -> None:
        """Before the first step it is probably the job's fault, and afterwards the node's."""
        if not self.has_trained:
            self._failed_starts += 1
            if isinstance(problem, ForgeError):
                raise problem
            others_work = any(member.status.is_warm for member in self.pool.arrived)
            if (
                self._failed_starts >= FAILED_STARTS_OF_A_BUG * self._job.cluster.min_workers
                and not others_work
            ):
                raise ForgeError(f"Workers keep failing to start:\n{problem}")
        if machine and isinstance(problem, ForgeError):
            self._event("excluded", f"Leaving out {machine}: {problem}", node_id=machine.node_id)
            self.pool.bar(machine.node_id)
        elif machine:
            last_line = str(problem).strip().splitlines()[-1]
            self._event("notice", f"A worker failed to start on {machine}: {last_line}")
            self.blame(machine, "failed to start")

    def _announce_if_shunned(self, machine: Machine) -> None:
        if machine.device not in self._announced and self.offenders.shuns(machine):
            self._announced.add(machine.device)
            message = f"Leaving out {machine} after repeated faults, unless min_workers needs it."
            self._event("excluded", message, node_id=machine.node_id, device=machine.device)
