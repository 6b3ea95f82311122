"""What regrouping assumes of Ray and of torch. After an upgrade, a failure names what moved."""

import inspect
import re
from importlib import import_module

import pytest

CONTROLLER = "ray.train.v2._internal.execution.controller.controller:TrainController"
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
        (f"{CONTROLLER}.__init__", ["train_fn_ref", "train_run_context", "scaling_policy", "failure_policy"]),
        (f"{CONTROLLER}.run", []),
        (f"{CONTROLLER}.get_result", []),
        (f"{TRAINER}._get_train_func", []),
        (f"{TRAINER}._create_default_callbacks", []),
        (f"{TRAINER}._initialize_and_run_controller", []),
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
        (f"{CONTROLLER}._start_worker_group", "self.worker_group_cls.create("),
        (f"{CONTROLLER}._start_worker_group", "worker_group_context=worker_group_context"),
        (f"{CONTROLLER}.__init__", "HEALTH_CHECK_INTERVAL_S_ENV_VAR"),
        (f"{CONTROLLER}._shutdown", "before_controller_shutdown"),
        (f"{TRAINER}.fit", "self._initialize_and_run_controller("),
        (f"{C10D}:_process_group_name", "_world.group_count"),
    ],
)
def test_a_private_function_still_does_what_we_rely_on(name, text):
    assert text in inspect.getsource(find(name))


def test_the_controller_asks_nothing_of_a_group_that_ours_lacks():
    from forge_ray.cluster.train_seams import SurvivorGroup

    asked = set(
        re.findall(
            r"self\.(?:_worker_group|get_worker_group\(\))\.(\w+)", inspect.getsource(find(CONTROLLER))
        )
    )
    never_reached = {"replace_replica_group", "abort"}  # we have no replica groups, and stop in our own way
    assert asked - never_reached == {name for name in vars(SurvivorGroup) if name[0] != "_"} - {"create"}
