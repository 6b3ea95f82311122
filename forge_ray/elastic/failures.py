"""The failure policy: what a broken attempt means, who is to blame, and when to stop trying."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from forge_ray.elastic.group import Group
from forge_ray.elastic.health import STRIKES
from forge_ray.elastic.messages import Settings
from forge_ray.elastic.status import Machine
from forge_ray.errors import ForgeError

# Crashes and hangs have more innocent causes than exceptions do.
CRASHES_ALLOWED = 5
# A device can spend the retries sooner than Ray starts a worker elsewhere, so the last try waits for one.
SPARE_SECONDS = 15.0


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
    blamed: set[str] = field(default_factory=set)  # devices
    lone_crashes: Counter[str] = field(default_factory=Counter)  # by device, with no peer to compare it to
    spent: float = math.inf  # when. One last try may follow, without the suspect.


class FailurePolicy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._budget: RetryBudget | None = None
        self.suspect: Machine | None = None  # left out until the barrier is passed

    @property
    def keeps_crashing(self) -> bool:
        return self._budget is not None and self._budget.crashes > 1

    @property
    def is_on_last_try(self) -> bool:
        return self._budget is not None and self._budget.spent < math.inf

    def lacking_workers(self, now: float) -> KeepsFailing | None:
        """The run's end, if the last try has waited long enough for them."""
        budget = self._budget
        return _keeps_failing(budget) if budget and now - budget.spent > SPARE_SECONDS else None

    def note_progress(self, group: Group) -> list[tuple[Machine, str]]:
        """Who is to blame, now that the run has got past its trouble."""
        # Results are read one step late, so a fault in step k can strike when k - 2 is the last known.
        if not self._budget or group.step <= self._budget.barrier + 1:
            return []
        is_counted = self.suspect and self.suspect.device in self._budget.blamed
        suspect, self._budget, self.suspect = None if is_counted else self.suspect, None, None
        was_left_out = suspect and all(each.machine.device != suspect.device for each in group.workers)
        return [(suspect, "failed where others did not")] if suspect and was_left_out else []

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
            return self._spend([], None if rank is None else machines[rank], usable, now)
        if has_outside_cause:
            return Verdict([])
        budget = self._open_budget(group, story, now)
        budget.crashes += 1
        culprit = machines[min(crashed)] if crashed else None
        if not culprit or any(machines[rank].device != culprit.device for rank in crashed):
            return self._spend([], culprit, usable, now)
        if len(crashed) < len(machines):
            budget.blamed.add(culprit.device)
            return self._spend([(culprit, crashed[min(crashed)])], culprit, usable, now)
        budget.lone_crashes[culprit.device] += 1
        if budget.lone_crashes[culprit.device] >= STRIKES:  # in time for another device to be asked for
            self.suspect = self.suspect or culprit
        return self._spend([], culprit, usable, now)

    def _open_budget(self, group: Group, cause: str, now: float) -> RetryBudget:
        self._budget = self._budget or RetryBudget(group.step + 1, cause, now)
        return self._budget

    def _spend(
        self, blamed: list[tuple[Machine, str]], culprit: Machine | None, usable: list[Machine], now: float
    ) -> Verdict:
        budget, allowed = self._budget, self._settings.errors_allowed
        assert budget
        if budget.errors <= allowed and budget.crashes <= max(CRASHES_ALLOWED, allowed):
            return Verdict(blamed)
        culprit = culprit or self.suspect
        if self.is_on_last_try or not culprit or culprit.device != (self.suspect or culprit).device:
            return Verdict(blamed, _keeps_failing(budget))
        others = sum(each.device != culprit.device for each in usable)
        if budget.errors > allowed and others < self._settings.min_workers:  # a bug is told at once
            return Verdict(blamed, _keeps_failing(budget))
        self.suspect, budget.spent = culprit, now
        return Verdict(blamed, is_new_suspect=True)


def _keeps_failing(budget: RetryBudget) -> KeepsFailing:
    return KeepsFailing(f"The run keeps failing at one point. The first cause: {budget.first_cause}")
