"""A run has thousands of events, so a tracker's page shows only the newest of each kind."""

from forge_ray.metrics.reports import Event
from forge_ray.metrics.trackers.follow import safe_name

MOST_KINDS = 30
LONGEST_TEXT = 5000


class NewestEvents:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def take(self, events: dict[int, Event]) -> dict[str, str]:
        """The texts to show, by kind. An old event that is sent again replaces no newer one."""
        texts = {}
        for number, event in sorted(events.items()):
            kind = safe_name(str(event["kind"]))
            if kind not in self._numbers and len(self._numbers) >= MOST_KINDS:
                kind = "other"
            if number >= self._numbers.get(kind, 0):
                self._numbers[kind] = number
                texts[kind] = f"{event['kind']}: {event['message']}"[:LONGEST_TEXT]
        return texts
