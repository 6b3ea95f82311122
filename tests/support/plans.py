"""Runs that look as if a plan had been carried out, with no cluster."""

from forge_ray.commands.planning.provenance import make_record, write_files
from forge_ray.runs import succeed
from tests.support.saved_state import random_tensors, save


def as_if_trained(plan, *steps, ending="stopped", tensors=random_tensors):
    """`tensors` gives a step's saved state."""
    submission = succeed(plan.run, plan.earlier, make_record(plan, None))
    write_files(submission, plan, None)
    for step in steps:
        save(submission, step, tensors(step))
    submission.end(ending)
    return submission
