"""Decides what a broken attempt means: a preemption, a bad device, or a bug that ends the run."""

from forge_ray.cluster.budget import Budget
from forge_ray.cluster.chronicle import Chronicle, describe_wreck
from forge_ray.cluster.group import Group, Wreck
from forge_ray.cluster.roster import Roster
from forge_ray.errors import ForgeError
from forge_ray.train.machine import Machine


class Judge:
    def __init__(self, roster: Roster, chronicle: Chronicle, min_workers: int) -> None:
        self._roster, self._chronicle, self._min_workers = roster, chronicle, min_workers
        self._budget = Budget()
        self._suspect: Machine | None = None

    def note_progress(self, step: int) -> None:
        if self._budget.is_passed(step):
            if self._suspect:  # the step went through without it
                self._roster.blame(self._suspect, "failed where others did not")
            self._budget = Budget()
            self._suspect = self._roster.suspect = None

    def rule(self, group: Group, wreck: Wreck, departed_nodes: set[str]) -> None:
        """Raises if another attempt is of no use."""
        if final := next((failure.final for failure in wreck.failures.values() if failure.final), None):
            raise final
        machines = [member.machine for member in group.members]
        preempted = {rank for rank in wreck.lost if machines[rank].node_id in departed_nodes}
        story = describe_wreck(group, wreck, preempted)
        self._chronicle.fault(group, wreck, story)
        crashed = [rank for rank in wreck.lost if rank not in preempted]
        for rank in crashed:
            self._roster.blame(machines[rank], wreck.lost[rank])
        cause = wreck.first_cause()
        if cause and not cause[1].from_peer:
            self._count(
                group.step, f"{story}\n{cause[1].traceback.rstrip()}", machines[cause[0]], is_error=True
            )
        elif not preempted:
            self._count(group.step, story, machines[crashed[0]] if crashed else None, is_error=False)

    def _count(self, step: int, story: str, suspect: Machine | None, *, is_error: bool) -> None:
        device = suspect.device if suspect else None
        has_spare = (
            sum(member.machine.device != device for member in self._roster.wanted()) >= self._min_workers
        )
        verdict = self._budget.count(step, story, device, is_error=is_error, has_spare=has_spare)
        if verdict == "give up":
            raise ForgeError(
                f"The run keeps failing at one point. The first cause: {self._budget.first_cause}"
            )
        if verdict == "retry without the suspect":
            self._suspect, self._roster.suspect = suspect, device
            self._chronicle.notice(f"It happened again. Trying once without {suspect}.")
