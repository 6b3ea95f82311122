import json
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import lr_scheduler as schedules
from torch.optim import swa_utils
from xxhash import xxh3_64_hexdigest

from forge_ray import runs
from forge_ray.checkpoint import state as saved_state
from forge_ray.checkpoint.catalog import Damaged, Entry, Receipt, Source, shard_name
from forge_ray.checkpoint.reader import Reader
from forge_ray.checkpoint.shard_file import ShardFile
from forge_ray.checkpoint.state_dicts import VALUES, StateDicts, load_checkpoint
from forge_ray.commands.evaluate import print_evaluation
from forge_ray.commands.export import export_run
from forge_ray.commands.inspect import inspect
from forge_ray.commands.plan import make_plan
from forge_ray.config import Job
from forge_ray.errors import BadInput
from forge_ray.storage import Folder
from tests.support.ranks import on_ranks
from tests.support.saved_state import random_tensors, save

ROWS = 12


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Net(nn.Module):
    """With a tie, a frozen weight, an unused one, fewer rows than ranks, buffers and extra state."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.head = nn.Linear(5, 1)
        self.tied.weight = self.second.weight
        self.first.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.randn(2))
        self.register_buffer("offset", torch.randn(5))
        self.register_buffer("gain", torch.rand(()) + 1)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.calls = 0

    def forward(self, inputs):
        self.calls += self.training
        hidden = self.tied(self.second(self.first(inputs).tanh() + self.offset).tanh())
        return (self.head(hidden) * self.gain - self.calls).square().mean()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def sealed(state):
    file = ShardFile(state)
    file.capture()
    data, receipt = file.seal()
    return data.tobytes(), receipt


def reader_of(files):
    return Reader(
        Source([each for _, each in files], lambda i, start, size: files[i][0][start : start + size])
    )


def files_of(**objects):
    return [sealed(StateDicts(objects, 0, 1).state())]


def load(files, **objects):
    StateDicts(objects, 0, 1).load(reader_of(files))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().copy()


def wrap(model, how, parts):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if how != "plain":
        size = dist.get_world_size()
        shape, names = ((2, size // 2), ("replicas", "shards")) if how == "hsdp" else ((size,), None)
        options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if how == "offload" else {}
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for each in (*parts, model):
            fully_shard(each, mesh=mesh, **options)
    return model


OPTIMIZERS = {
    "adamw": lambda model: optim.AdamW(model.named_parameters(), 0.01, amsgrad=True),
    "fused": lambda model: optim.AdamW(model.parameters(), torch.tensor(0.01), fused=True),
    "sgd": lambda model: optim.SGD(model.parameters(), 0.01, momentum=0.9),
    "adagrad": lambda model: optim.Adagrad(model.parameters(), 0.01),
    "adafactor": lambda model: optim.Adafactor(model.parameters(), 0.01),
    "muon": lambda model: optim.Muon([each for each in model.parameters() if each.numel() > 5], 0.01),
    "lbfgs": lambda model: optim.LBFGS(model.parameters(), 0.1, max_iter=2),
}


def train(how, steps, files=None, kind="adamw", is_llama=False):
    """On the current group. Returns this rank's file, if it writes one, and the whole weights."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(1 if files else 0)
    if is_llama:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
        net = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
    else:
        net = Net()
    model = wrap(net, how, net.model.layers if is_llama else [net.first])
    optimizer = OPTIMIZERS[kind](model)
    schedule = schedules.StepLR(optimizer, 1, 0.9)
    note = Box("x" * 100_000 * rank)
    objects = StateDicts(
        {"model": model, "optimizer": optimizer, "schedule": schedule, "note": note}, rank, size
    )
    if files:
        objects.load(reader_of(files))
        assert note.value == ""

    def loss_at(step):
        batch = torch.rand(ROWS, 4, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]
        return model((batch * 31).long(), labels=(batch * 31).long()).loss if is_llama else model(batch)

    def backward(step):
        model.zero_grad()
        (loss := loss_at(step)).backward()
        return loss.detach()

    for step in steps:
        optimizer.step(lambda step=step: backward(step))
        schedule.step()
    with torch.no_grad():  # an evaluation, which leaves FSDP's root gathered
        model.eval()
        loss_at(0)
    state = objects.state()
    assert rank >= state.count or state.index == rank
    weights = {name: whole(each) for name, each in net.state_dict().items() if torch.is_tensor(each)}
    return sealed(state) if rank < state.count else None, weights


def run_on(size, *args, **options):
    results = on_ranks(size, train, *args, **options)
    return [file for file, _ in results if file], [weights for _, weights in results]


def assert_close(weights, expected, tolerance=1e-5):
    assert weights.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], atol=tolerance, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "groups"),
    [
        ("adamw", [("fsdp", 3), ("ddp", 2), ("hsdp", 4), ("plain", 1), ("fsdp", 1), ("offload", 2)]),
        ("fused", [("ddp", 2), ("fsdp", 4), ("fsdp", 3)]),
        ("sgd", [("hsdp", 2), ("hsdp", 4), ("ddp", 3)]),
        ("adagrad", [("fsdp", 2), ("fsdp", 3)]),
        ("adafactor", [("plain", 1), ("ddp", 2)]),  # torch's cannot step under FSDP
    ],
)
def test_training_goes_on_under_any_wrapper_and_world_size(kind, groups):
    files, names = None, set()
    for index, (how, size) in enumerate(groups):
        files, weights = run_on(size, how, range(2 * index, 2 * index + 2), files, kind)
        assert len(files) == {"plain": 1, "ddp": 1, "hsdp": size // 2}.get(how, size)
        names.add(frozenset(reader_of(files).shapes))
    assert len(names) == 1
    expected = train("plain", range(2 * len(groups)), kind=kind)[1]
    for each in weights:
        assert_close(each, expected)


def test_muon_is_resharded_exactly():
    """Its steps round in bfloat16, differently for each world size, so only one size takes steps."""
    files, _ = run_on(2, "fsdp", range(2), kind="muon")
    for how, size in (("fsdp", 3), ("ddp", 2)):
        files, _ = run_on(size, how, [], files, "muon")
    _, (weights, _) = run_on(2, "fsdp", range(2, 4), files, "muon")
    assert_close(weights, run_on(2, "fsdp", range(4), kind="muon")[1][0], 0)


def test_a_tied_llama_is_saved_once_and_resized():
    files, _ = run_on(2, "fsdp", range(2), is_llama=True)
    assert "model/lm_head.weight" not in reader_of(files).shapes
    _, weights = run_on(1, "fsdp", range(2, 4), files, is_llama=True)
    assert_close(weights[0], run_on(1, "plain", range(4), is_llama=True)[1][0], 1e-4)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_resumes_exactly(kind):
    file, _ = train("plain", range(3), kind=kind)
    assert_close(train("plain", range(3, 6), [file], kind)[1], train("plain", range(6), kind=kind)[1], 0)


def ranks_that_differ(files):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = wrap(nn.Linear(3, 3), "fsdp", [])
    norm, plain = nn.BatchNorm1d(2), [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer, shadow = optim.Adam(plain), Box()
    objects = StateDicts({"model": model, "norm": norm, "optimizer": optimizer, "shadow": shadow}, rank, size)
    if not files:
        norm.running_mean.fill_(rank + 7)
        plain[rank].sum().backward()
        optimizer.step()
        shadow.value = model.weight.detach() * 2
        return sealed(objects.state())
    objects.load(reader_of(files))
    assert np.array_equal(whole(shadow.value - model.weight), whole(model.weight))
    return norm.running_mean.tolist(), list(optimizer.state_dict()["state"])


def test_rank_0_wins_where_ranks_differ():
    assert on_ranks(2, ranks_that_differ, on_ranks(3, ranks_that_differ, None)) == [([7, 7], [0])] * 2


def test_wrappers_inside_other_objects_leave_no_trace():
    class Trainer:
        def __init__(self, model):
            self.model = model

        def state_dict(self):
            return {"model": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])

    def compiled(module):
        return torch.compile(module, backend="eager")

    inner = nn.Linear(2, 2)
    wrapped = compiled(nn.DataParallel(nn.Sequential(compiled(inner))))
    files = files_of(trainer=Trainer(wrapped), ema=swa_utils.AveragedModel(nn.DataParallel(inner)))
    assert {"trainer/model/0.weight", "ema/module.weight"} < set(reader_of(files).shapes)
    model, ema = nn.Sequential(nn.Linear(2, 2)), swa_utils.AveragedModel(nn.Linear(2, 2))
    load(files, trainer=Trainer(model), ema=ema)
    assert torch.equal(model[0].weight, inner.weight) and torch.equal(ema.module.weight, inner.weight)


def test_tensors_are_saved_from_and_loaded_into_where_they_lie():
    def build():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.register_buffer("strided", torch.randn(4, 6)[:, ::2])
        model.register_buffer("single", torch.randn(3, 3)[:1, 1])
        model.register_buffer("turned", torch.randn(2, 3).T)
        return {"model": model, "optimizer": optim.Adam(model.parameters()), "ema": Box(torch.randn(3))}

    old, new = build(), build()
    old["model"](torch.randn(1, 3, 4, 4)).sum().backward()
    old["optimizer"].step()
    shard = StateDicts(old, 0, 1).state().tensors["model/weight"]
    assert shard.local.data_ptr() == old["model"].weight.data_ptr()
    before = [each.data_ptr() for each in (new["model"].weight, new["ema"].value)]
    load(files_of(**old), **new)
    assert [each.data_ptr() for each in (new["model"].weight, new["ema"].value)] == before
    for name in old:
        torch.testing.assert_close(new[name].state_dict(), old[name].state_dict(), rtol=0, atol=0)
    for each in (new["model"].weight, new["optimizer"].state[new["model"].weight]["exp_avg"]):
        assert each.is_contiguous(memory_format=torch.channels_last)


def test_tensors_that_are_one_in_a_fresh_object_come_apart():
    box = Box(dict.fromkeys([1, "1"], torch.zeros(2)))
    load(files_of(box=Box({1: torch.ones(2), "1": torch.full((2,), 2.0)})), box=box)
    assert {key: each.tolist() for key, each in box.value.items()} == {1: [1, 1], "1": [2, 2]}


def test_best_weights_that_begin_as_the_models_own_do_not_overwrite_it():
    best, latest, model = (nn.Linear(2, 2) for _ in range(3))
    box = Box(model.state_dict())
    load(files_of(best=Box(best.state_dict()), model=latest), best=box, model=model)
    assert torch.equal(model.weight, latest.weight) and torch.equal(box.value["weight"], best.weight)


def test_the_layout_stays_as_plain_values_change():
    box = Box()
    objects, sizes = StateDicts({"box": box}, 0, 1), []
    for box.value in (0, random.getstate(), "x" * 100_000, 0):
        sizes.append(objects.state().tensors[VALUES].shape)
    assert sizes[0] == sizes[1] < sizes[2] == sizes[3]


SCHEDULES = [
    lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 9)], [4]),
    lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.ExponentialLR(o, 0.9)]),
    lambda o: schedules.MultiStepLR(o, [2, 5, 5]),
    lambda o: schedules.ReduceLROnPlateau(o, patience=1),
    lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: schedules.MultiplicativeLR(o, lambda step: 0.9),
    lambda o: schedules.OneCycleLR(o, 1, 20),
    lambda o: schedules.CyclicLR(o, 0.1, 1, 2),
    lambda o: schedules.PolynomialLR(o, 9),
    lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    lambda o: swa_utils.SWALR(o, 0.01),
]


@pytest.mark.parametrize("saved_at", [0, 3])
@pytest.mark.parametrize("make", SCHEDULES)
def test_schedules_and_scalers_resume(make, saved_at):
    def build():
        optimizer = optim.SGD([nn.Parameter(torch.ones(1))], 0.5, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return {"optimizer": optimizer, "schedule": make(optimizer), "scaler": scaler}

    def advance(steps, optimizer, schedule, scaler):
        seen, [group] = [], optimizer.param_groups
        for _ in range(steps):
            optimizer.zero_grad()
            scaler.scale(group["params"][0].sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step(*[1.0] * isinstance(schedule, schedules.ReduceLROnPlateau))
            seen.append((group["lr"], group["momentum"], scaler.get_scale()))
        return seen

    old, new = build(), build()
    advance(saved_at, **old)
    load(files_of(**old), **new)
    assert advance(5, **new) == advance(5, **old)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers())
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.integers(2**64, 2**300),
    st.sampled_from([torch.bfloat16, torch.device("cpu"), torch.Size([2]), np.float64(1), np.str_("")]),
    numpy_st.arrays(numpy_st.scalar_dtypes(), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=2)),
    numpy_st.scalar_dtypes().flatmap(numpy_st.from_dtype),
    st.sets(KEYS, max_size=1),
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(KEYS, inner, max_size=3)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, lambda items: deque(items, 5))),
        *(dicts.map(kind) for kind in (dict, OrderedDict, lambda items: defaultdict(list, items))),
    )


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.recursive(LEAVES, containers, max_leaves=6))
def test_plain_values_come_back_with_their_types(value):
    load(files_of(box=Box(value)), box=(box := Box()))
    assert repr(box.value) == repr(value)


def test_generators_and_huge_ints_come_back():
    value = [
        random.Random(0).getstate(),
        np.random.default_rng(0).bit_generator.state,
        -(7**9999),
        Counter("aa"),
    ]
    load(files_of(box=Box(value)), box=(box := Box()))
    assert box.value == value


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        ([1], "thing: its type, list, has no state_dict"),
        (Box({"a": [len]}), "thing/value/a/0: its type is builtin_function"),
        (Box(np.array([None])), "thing/value: its type is ndarray of object"),
        (Box(torch.eye(2).to_sparse()), "thing/value: it is a sparse"),
        (Box({torch.ones(1): 1}), "a tensor as a key"),
        (Box(torch.ones(1).expand(3)), "expanded"),
        (Box(torch.ones(1, dtype=torch.complex128)), "no torch.complex128"),
        (nn.Linear(1, 1, device="meta"), "thing/weight: it has no values yet"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_once(thing, message):
    with pytest.raises(BadInput, match=message):
        StateDicts({"thing": thing}, 0, 1)


def refuse_other_sharding():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh, model = init_device_mesh("cpu", (2,)), wrap(nn.Linear(2, 2), "fsdp", [])
    local_state = optim.Adam(model.parameters())
    local_state.state[model.bias]["mean"] = torch.ones(1)
    refused = {
        "thing/value: .*tensor parallelism": Box(distribute_tensor(torch.eye(2), mesh, [Shard(1)])),
        "in order": Box(DTensor.from_local(torch.eye(2), DeviceMesh("cpu", [1, 0]), [Shard(0)])),
        "fully_shard instead": FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu")),
        "plain optimizer": ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), optim.Adam),
        "thing/state/1/mean: .*plain tensor": local_state,
        "thing/value: .*each optimizer itself": Box(optim.Adam(model.parameters()).state_dict()),
    }
    for message, thing in refused.items():
        with pytest.raises(BadInput, match=message):
            StateDicts({"model": model, "thing": thing}, dist.get_rank(), 2)
    return len(refused)


def test_other_ways_of_sharding_are_refused():
    assert on_ranks(2, refuse_other_sharding) == [6, 6]


def test_state_that_does_not_fit_names_the_difference():
    model, untied = Net(), Net()
    untied.tied.weight = nn.Parameter(torch.ones(5, 5))
    same = {"model": model, "optimizer": optim.Adam(model.parameters())}
    files, wider = files_of(**same), Net()
    wider.head = nn.Linear(5, 2)
    misfits = {
        "only there: optimizer": {"model": model},
        "only here: ema": same | {"ema": Box()},
        "only here: model/bias, model/weight": same | {"model": nn.Linear(1, 1)},
        r"model/head.weight is \(1, 5\) there and \(2, 5\) here": same | {"model": wider},
        "tied to model/second.weight there": same | {"model": untied},
        "Adam there and SGD here": same | {"optimizer": optim.SGD(model.parameters())},
        r"parameter 6 of optimizer is \(1, 5\)": same | {"optimizer": optim.Adam(wider.parameters())},
        "model.load_state_dict raised KeyError": same | {"model": Box()},
    }
    for message, objects in misfits.items():
        with pytest.raises(BadInput, match=f"{message}.*another run name"):
            load(files, **objects)


def test_nothing_remains_of_a_load_that_failed():
    older, expected = train("plain", [])
    newer, receipt = train("plain", range(2))[0]
    model = Net()
    optimizer = OPTIMIZERS["adamw"](model)
    schedule = schedules.StepLR(optimizer, 1, 0.9)
    objects = StateDicts({"model": model, "optimizer": optimizer, "schedule": schedule, "note": Box()}, 0, 1)
    altered = bytearray(newer)
    altered[receipt.header_bytes + 400] ^= 1
    objects.load(reader_of([(newer, receipt)]))  # as on a rank whose own part is sound
    with pytest.raises(Damaged, match="checksum"):
        objects.load(reader_of([(bytes(altered), receipt)]))
    objects.load(reader_of([older]))
    assert (model.calls, schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0, 0.01)
    assert not optimizer.state
    assert_close({name: whole(model.state_dict()[name]) for name in expected}, expected, 0)


def with_values(state):
    text = f'{{"box": {{"outline": {{}}, "state": {state}}}}}'.encode()
    tensors = {VALUES: torch.tensor(list(text), dtype=torch.uint8), "one": torch.ones(1)}
    shards = {name: saved_state.Shard(each, tuple(each.shape)) for name, each in tensors.items()}
    return sealed(saved_state.State(shards, 0, 1))


@pytest.mark.parametrize(
    "state",
    [
        "",
        pytest.param("[" * 5000, id="deep"),
        '["eval", "1"]',
        '["dtype", "torch.load"]',
        '["bytes", 1000000000000]',
        '["dict", [[["list", []], 1]]]',
        '["numpy", "|O8", [1], "AAAAAAAAAAA="]',
        '["numpy", "<f8", [1000000000000], ""]',
        '["tensor", "absent", [1], "cpu"]',
        '["tensor", "one", [1000000000000], "cpu"]',
    ],
)
def test_malformed_values_are_damage(state):
    with pytest.raises(Damaged):
        load([with_values(state)], box=Box())


def test_nothing_is_allocated_for_bytes_that_are_not_there():
    size = 10**15
    extra = json.dumps({"full_shape": [size], "xxh3": ""})
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = bytes(8) + json.dumps({VALUES: entry, "__metadata__": {VALUES: extra}}).encode()
    with pytest.raises(Damaged, match="truncated"):
        load([(header, Receipt(len(header) + size, len(header), xxh3_64_hexdigest(header)))], box=Box())


@pytest.fixture
def own_run(tmp_path):
    job = Job(run={"name": "own", "storage": str(tmp_path)})
    return runs.submit(Folder(job.run_uri), {"config": job.model_dump(mode="json"), "own_loop": {}})


def test_load_checkpoint_fills_some_objects_without_a_group(own_run, tmp_path):
    expected = {}
    for step in (1, 2):
        files, (expected[step], *_) = run_on(3, "fsdp", range(step))
        entry = Entry.new(own_run, 1, step)
        for index, (data, _) in enumerate(files):
            entry.folder.write(shard_name(index), data)
        entry.commit(own_run, [receipt for _, receipt in files])
    for asked, step in ((None, 2), (1, 1)):
        model = Net()
        assert load_checkpoint(tmp_path / "own", asked, model=model) == step
        assert_close({name: whole(model.state_dict()[name]) for name in expected[step]}, expected[step], 0)
    with pytest.raises(BadInput, match=r"only here: net \(saved were model, optimizer"):
        load_checkpoint(tmp_path / "own", net=Net())


def test_load_checkpoint_points_to_export_for_our_own_trainer(submission):
    save(submission, 1, random_tensors(0))
    with pytest.raises(BadInput, match="forge-ray export"):
        load_checkpoint(submission.run.uri, model=Net())


def test_commands_that_need_our_model_refuse_an_own_loop(own_run, tmp_path):
    run, child = own_run.run.uri, {"name": "child", "storage": str(tmp_path)}
    save(own_run, 1, random_tensors(0))
    before = sorted(tmp_path.rglob("*"))
    commands = {
        "export .*load_checkpoint": lambda: export_run(run, str(tmp_path / "out")),
        "eval .*load_checkpoint": lambda: print_evaluation(run, ["data"], None, None, False),
        "inspect .*your own training loop": lambda: inspect(run, False, False, 1),
        "fork_from .*load_checkpoint": lambda: make_plan(Job(run=child | {"fork_from": f"{run}@1"})),
        "init_from .*load_checkpoint": lambda: make_plan(Job(run=child, model={"init_from": run})),
        "Resuming .*its script": lambda: make_plan(own_run.job()),
    }
    for message, command in commands.items():
        with pytest.raises(BadInput, match=message):
            command()
    assert sorted(tmp_path.rglob("*")) == before
