from collections import Counter
from types import SimpleNamespace

from forge_ray.config import Data, Job, Train
from forge_ray.data.stream import Stream, fork_origin, steps_after
from forge_ray.train.step_log import StepLog
from tests.support.datasets import dataset_of, numbered_texts


def test_each_datasets_tokens_add_up_over_the_steps_that_the_run_trained(tmp_path):
    a, b = (dataset_of(tmp_path, name, numbered_texts(200, name)) for name in "ab")
    data = Data(path={a: 2, b: 1}, seq_len=16, skip_steps=[(2, 2), (5, 8), (7, 9)])
    job = Job(data=data, train=Train(steps=14, global_batch=4))
    parent = Stream(job)
    fork = Stream(job, fork_origin(job, parent._origin, parent.fingerprints(), 6))
    for stream, start in ((parent, 0), (fork, 6)):
        seen = Counter()
        for step in steps_after(job, start):
            seen.update(stream.batch(step, range(4)).sources.tolist())
            result = SimpleNamespace(step=step, source_loss_sums=[0, 0], source_tokens=[0, 0])
            assert StepLog._by_dataset(SimpleNamespace(_stream=stream), result) == {
                f"data/{name}/tokens": 16 * seen[source] for source, name in enumerate(stream.names)
            }
