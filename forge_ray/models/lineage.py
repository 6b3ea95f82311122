"""What a run's model inherits beside its weights, kept with the run so that an export has it too."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from forge_ray.errors import BadInput
from forge_ray.models.hf import files as hf_files
from forge_ray.models.shape import is_run, split_step
from forge_ray.runs import Submission, latest_submission
from forge_ray.storage import Folder

FORMAT_VERSION = 1
FILE = "inherited.json"


@dataclass(frozen=True)
class Inheritance:
    context: int = 0  # the longest sequence that an ancestor was trained for
    settings: dict[str, Any] = field(default_factory=dict)  # a Hugging Face ancestor's, by file name
    datasets: list[str] = field(default_factory=list)  # the fingerprints of those that it was trained on
    unread: str | None = None  # an ancestor whose settings could not be read; it is tried again

    def write(self, submission: Submission) -> None:
        submission.folder.write_json(FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


def inherited_from(origin: str | None) -> Inheritance:
    """`origin` is a `model.init_from` or a `run.fork_from`."""
    if not origin:
        return Inheritance()
    if is_run(origin):
        return inherited_from_run(latest_submission(Folder(split_step(origin)[0])))
    settings = hf_files.read_settings(origin)
    context = settings.get("config.json", {}).get("max_position_embeddings")
    return Inheritance(context if isinstance(context, int) else 0, settings)


def inherited_from_run(submission: Submission) -> Inheritance:
    """What the run inherited, with its own context and datasets counted."""
    job, stored = submission.job(), submission.folder.read_json(FILE)
    if stored and stored.pop("format_version") > FORMAT_VERSION:
        raise BadInput(f"{submission.run} was written by a newer forge-ray. Upgrade to open it.")
    if stored and not stored["unread"]:
        inheritance = Inheritance(**stored)
    else:
        inheritance = _from_ancestors([job.run.fork_from, job.model.init_from])
    mixtures = "+".join(submission.record().get("fingerprints", {}).values())
    datasets = {term.partition("*")[0] for term in mixtures.split("+")} | set(inheritance.datasets)
    return replace(inheritance, context=max(inheritance.context, job.data.seq_len), datasets=sorted(datasets))


def _from_ancestors(origins: list[str | None]) -> Inheritance:
    """For a run that kept no record of its own. It must open even if its ancestors are gone."""
    unread = None
    for origin in filter(None, origins):
        try:
            return inherited_from(origin)
        except (BadInput, RecursionError):  # a run may since have been moved to its parent's place
            unread = origin
    return Inheritance(unread=unread)
