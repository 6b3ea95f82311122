"""The private parts of Ray and torch that we rest on. After an upgrade, a failure names what moved."""

import inspect
import re
from importlib import import_module

import pytest

from forge_ray.cluster.worker import gpu_index

EXECUTION = "ray.train.v2._internal.execution"
CONTROLLER = f"{EXECUTION}.controller.controller:TrainController"
GROUP = f"{EXECUTION}.worker_group:WorkerGroup"
WORKER = f"{EXECUTION}.worker_group.worker:RayTrainWorker"
CONTEXT = f"{EXECUTION}.context:TrainContext"
CALLBACKS = "ray.train.v2._internal.callbacks"
TRAINER = "ray.train.torch:TorchTrainer"
C10D = "torch.distributed.distributed_c10d"


def find(name):
    module, _, path = name.partition(":")
    found = import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (f"{CONTROLLER}.__init__", ["train_fn_ref", "scaling_policy", "failure_policy", "validation_config"]),
        (f"{CONTROLLER}.get_all_reported_checkpoints", ["current_report_index", "consistency_mode"]),
        (f"{GROUP}._init_train_context", ["workers", "sync_actor"]),
        (f"{GROUP}._get_worker_runtime_env", []),
        (f"{WORKER}.init_train_context", ["synchronization_actor", "controller_actor", "worker_callbacks"]),
        (f"{WORKER}.mark_preempt", ["info"]),
        (f"{TRAINER}._get_train_func", []),
        (f"{TRAINER}._create_default_callbacks", []),
        ("ray.air._internal.torch_utils:contains_tensor", []),
        ("ray._private.state:state.get_draining_nodes", []),
        ("ray._private.state:state.get_max_resources_from_cluster_config", []),
        (f"{C10D}:_set_pg_timeout", ["timeout"]),
        (f"{C10D}:_abort_process_group", []),
    ],
)
def test_a_private_function_is_still_there(name, parameters):
    assert set(parameters) <= set(inspect.signature(find(name)).parameters)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        # What we override or replace is still what Ray calls.
        (f"{CONTROLLER}._start_worker_group", "self.worker_group_cls.create("),
        (f"{CONTROLLER}._start_worker_group", "self._worker_group_callbacks_to_propagate"),
        (f"{CONTROLLER}._run_control_loop_iteration", "await self._step()"),
        (f"{CONTROLLER}._step", "await self._poll_workers()"),
        (f"{CONTROLLER}.get_result", "self._build_result()"),
        (f"{GROUP}._init_train_context", "self._init_train_context_on_workers("),
        (f"{CONTEXT}._sync_checkpoint_dir_name_across_ranks", 'caller_method_name="ray.train.report"'),
        (f"{EXECUTION}.collective_impl:barrier", "sync_actor.broadcast_from_rank_zero.remote("),
        (f"{CONTEXT}._wait_then_report", "self.report_order_condition.wait_for("),
        (f"{CONTEXT}._wait_then_report", "self.get_result_queue().put("),
        (f"{CONTEXT}._wait_then_report", "Reporting training result"),
        (f"{CONTEXT}.report", "self.checkpoint_upload_threadpool.submit("),
        (f"{CONTEXT}.report", "training_thread_runner.get_exception_queue().put("),
        (f"{CONTEXT}.get_all_reported_checkpoints", "self.report_call_index"),
        (f"{CALLBACKS}.datasets:RayDatasetShardProvider.__init__", "self._dataset_manager ="),
        (f"{CALLBACKS}.state_manager:StateManagerCallback.after_controller_start", "create_train_run("),
        ("ray.train.v2._internal.metrics.base:EnumMetric.record", "self._get_tags(self._current_value)"),
        (f"{C10D}:_process_group_name", "_world.group_count"),
    ],
)
def test_a_private_function_still_does_what_we_rely_on(name, text):
    assert text in inspect.getsource(find(name))


def test_a_torch_group_still_counts_its_collectives():
    assert callable(find(f"{C10D}:ProcessGroup._get_sequence_number_for_group"))


def test_the_controller_asks_nothing_new_of_a_group():
    """Ours has no placement group and no synchronization actor, which a new call might need."""
    source = inspect.getsource(find(CONTROLLER))
    asked = set(re.findall(r"self\.(?:_worker_group|get_worker_group\(\))\.(\w+)", source))
    never_reached = {"replace_replica_group", "abort"}  # we have no replica groups, and stop in our own way
    inherited = {"get_workers", "get_latest_poll_status", "get_worker_group_state"}
    assert asked - never_reached - inherited == {"poll_status", "shutdown"}


@pytest.mark.parametrize(
    ("assigned", "mask", "index"),
    [([3], None, 3), (["3"], "2,3", 1), ([0], "1,0", 1), (["GPU-b"], "GPU-a,GPU-b", 1), ([], None, None)],
)
def test_a_worker_finds_the_gpu_that_ray_assigned_under_any_mask(assigned, mask, index):
    assert gpu_index(assigned, mask) == index
