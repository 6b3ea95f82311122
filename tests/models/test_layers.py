import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_ray.checkpoint.state import shard_rows
from forge_ray.config import Model
from forge_ray.models.attention import Documents
from forge_ray.models.build import fill_initial
from forge_ray.models.kernels.cpu_attention import causal_attention
from forge_ray.models.kernels.grouped_matmul import tiled_matmul
from forge_ray.models.shape import resolve_model
from tests.support.networks import whole


@settings(max_examples=15, derandomize=True, deadline=None)
@given(length=st.integers(1, 300), kv_heads=st.integers(1, 2), group=st.integers(1, 3))
def test_cpu_attention_and_its_gradients_equal_torchs(length, kv_heads, group):
    torch.manual_seed(length)
    inputs = [
        torch.randn(2, length, heads, 8, requires_grad=True)
        for heads in (kv_heads * group, kv_heads, kv_heads)
    ]
    ours = causal_attention(*inputs)
    by_head = (each.transpose(1, 2) for each in inputs)
    theirs = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, upstream),
        torch.autograd.grad(theirs, inputs, upstream),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("n_experts", [0, 4])
def test_a_masked_document_is_scored_as_if_alone(n_experts):
    model = resolve_model(Model(n_experts=n_experts), 257)
    network = whole(model, lambda targets: fill_initial(model, 0, targets))
    tokens = torch.arange(40)[None]
    masked = network(tokens, (tokens >= 15).long())
    torch.testing.assert_close(masked[:, :15], network(tokens[:, :15]))
    torch.testing.assert_close(masked[:, 15:], network(tokens[:, 15:]))
    assert not torch.allclose(masked[:, 15:], network(tokens)[:, 15:], atol=1e-4)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(rows=st.integers(1, 1500), count=st.integers(2, 9))
def test_initial_rows_do_not_depend_on_the_sharding(rows, count):
    def drawn(wanted):
        target = torch.empty(len(wanted), 700)
        fill_initial(resolve_model(Model(), 257), 5, {"embedding.weight": (wanted, target)})
        return target

    full = drawn(range(rows))
    assert torch.equal(torch.cat([drawn(shard_rows(rows, index, count)) for index in range(count)]), full)
    assert len(full.unique(dim=0)) == rows


@settings(max_examples=40, derandomize=True, deadline=None)
@given(counts=st.lists(st.sampled_from([0, 1, 2, 7, 60]), min_size=1, max_size=6).filter(sum))
def test_tiled_experts_and_their_gradients_equal_a_matmul_for_each(counts):
    torch.manual_seed(sum(counts))
    x, weights = (
        torch.randn(sum(counts), 5, requires_grad=True),
        torch.randn(len(counts), 3, 5, requires_grad=True),
    )
    ours = tiled_matmul(x, weights, torch.tensor(counts).cumsum(0).int())
    plain = torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, weights), upstream) for each in (ours, plain)))


def test_a_document_starts_at_each_new_id_and_each_new_row():
    assert Documents.of(torch.tensor([[0, 0, 1, 2], [2, 2, 2, 3]])).starts.tolist() == [0, 2, 3, 4, 7, 8]
