"""The failure policy: what a broken attempt means, who is to blame, and when to stop trying."""

from dataclasses import dataclass
from typing import NamedTuple

from forge_ray.elastic.group import Group
from forge_ray.elastic.messages import Settings
from forge_ray.elastic.status import Machine
from forge_ray.errors import ForgeError

# Crashes and hangs have more innocent causes than exceptions do.
CRASHES_ALLOWED = 5


class KeepsFailing(ForgeError):
    """The retry budget is spent."""


class Verdict(NamedTuple):
    blamed: list[tuple[Machine, str]]
    end: ForgeError | None = None
    is_new_suspect: bool = False


@dataclass
class RetryBudget:
    """The faults since the run last got further than ever before. A bug comes back at the same step."""

    barrier: int  # the step that has not been passed
    first_cause: str
    began: float
    errors: int = 0
    crashes: int = 0


class FailurePolicy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._budget: RetryBudget | None = None
        self.suspect: Machine | None = None  # left out until the barrier is passed

    def note_progress(self, step: int) -> list[tuple[Machine, str]]:
        """Who is to blame, now that the run has got past its trouble."""
        # Results are read one step late, so a fault in step k can strike when k - 2 is the last known.
        if not self._budget or step <= self._budget.barrier + 1:
            return []
        suspect, self._budget, self.suspect = self.suspect, None, None
        return [(suspect, "failed where others did not")] if suspect else []

    def judge(
        self,
        group: Group,
        story: str,
        departed: set[str],
        *,
        has_broken_link: bool,
        usable: list[Machine],
        now: float,
    ) -> Verdict:
        """Lost nodes, broken links and storage outages are nobody's fault, and spend no retries."""
        failures = [*group.failures.values(), *filter(None, [group.start_failure])]
        if final := next((failure.final for failure in failures if failure.final), None):
            return Verdict([], final)
        machines = [worker.machine for worker in group.workers]
        crashed = {
            rank: loss.what
            for rank, loss in group.lost.items()
            if loss.is_own_fault and machines[rank].node_id not in departed
        }
        has_outside_cause = has_broken_link or any(machines[rank].node_id in departed for rank in group.lost)
        rank, cause = group.first_cause() or (None, group.start_failure)
        if cause and cause.from_storage:
            waited = now - self._open_budget(group, story, now).began
            return Verdict([], KeepsFailing(story) if waited > self._settings.wait_seconds else None)
        if cause and not cause.from_peer:
            budget = self._open_budget(group, f"{story}\n{cause.traceback.rstrip()}", now)
            budget.errors += 1
            return self._spend([], None if rank is None else machines[rank], usable)
        if has_outside_cause:
            return Verdict([])
        self._open_budget(group, story, now).crashes += 1
        suspect = machines[min(crashed)] if crashed else None
        failed_alone = len({machines[rank].device for rank in crashed}) == 1 and len(crashed) < len(machines)
        blamed = [(suspect, crashed[min(crashed)])] if suspect and failed_alone else []
        return self._spend(blamed, suspect, usable)

    def _open_budget(self, group: Group, cause: str, now: float) -> RetryBudget:
        self._budget = self._budget or RetryBudget(group.step + 1, cause, now)
        return self._budget

    def _spend(
        self, blamed: list[tuple[Machine, str]], culprit: Machine | None, usable: list[Machine]
    ) -> Verdict:
        budget, allowed = self._budget, self._settings.errors_allowed
        assert budget
        if budget.errors <= allowed and budget.crashes <= max(CRASHES_ALLOWED, allowed):
            return Verdict(blamed)
        others = [each for each in usable if culprit and each.device != culprit.device]
        if not self.suspect and len(others) >= self._settings.min_workers:
            self.suspect = culprit
            return Verdict(blamed, is_new_suspect=True)
        message = f"The run keeps failing at one point. The first cause: {budget.first_cause}"
        return Verdict(blamed, KeepsFailing(message))
