import pytest
import torch

from gaitformer import Embedder
from gaitformer.errors import GaitFormerError
from gaitformer.inference import embedder as module
from gaitformer.runs.run import build_model
from gaitformer.runtime.devices import pick_device
from tests.graphs import allow_graphs
from tests.helpers import relative_error, tiny_config
from tests.host_reads import refuse_host_reads


def used_model(fused, device):
    """Its running statistics and norm weights are not the initial ones."""
    torch.manual_seed(0)
    model = build_model(tiny_config(), fused)
    for norm in model.norms():
        norm.weight.data.normal_(), norm.bias.data.normal_(), norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
    return model.to(device)


def clips(device, steps=3):
    frames, numbers = torch.rand(2, steps, 64, 44), torch.randint(20, (2, steps)).cumsum(1)
    return frames.to(device), numbers.to(device), torch.randint(1, steps + 1, (2,)).to(device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)], ids=str)
def test_it_embeds_as_the_reference_does(triton_device, dtype, tolerance):
    batch = clips(triton_device)
    expected = used_model(False, triton_device).eval()(*batch)
    assert relative_error(Embedder(used_model(True, triton_device), dtype)(*batch), expected) < tolerance


@pytest.mark.parametrize("fused", [False, True])
def test_it_keeps_the_weights_it_was_given_and_leaves_the_model_alone(fused):
    model, batch = used_model(fused, "cpu"), clips("cpu")
    embedder = Embedder(model)
    before = embedder(*batch)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    assert model.training and torch.equal(embedder(*batch), before)
    with torch.no_grad():
        assert relative_error(model.eval()(*batch), before) > 0.1


def test_nothing_is_derived_from_the_weights_again(monkeypatch):
    embedder = Embedder(used_model(True, "cpu"))
    embedder(*clips("cpu"))
    for name in ("fusion.chain.fold_layer", "fusion.tpa.stack_weights", "fusion.transform._new_plan"):
        monkeypatch.setattr(f"gaitformer.{name}", lambda *_: pytest.fail("derived again"))
    assert embedder(*clips("cpu")).shape == (2, 3, 8)


def test_a_call_can_be_captured(triton_device):
    """A graph cannot hold anything that waits for the device."""
    embedder, batch = Embedder(used_model(True, triton_device)), clips(triton_device, steps=1)
    embedder.uses_graphs = False
    expected = embedder(*batch)
    with refuse_host_reads(triton_device):
        got = embedder(*batch)
    assert torch.equal(got, expected)


@pytest.fixture
def graphs(monkeypatch):
    """An embedder that uses graphs, and the list of its captures."""
    device, captures = pick_device(), allow_graphs(monkeypatch)
    embedder = Embedder(used_model(True, device))
    return embedder, captures


def test_a_graph_gives_each_batch_its_own_result(graphs):
    embedder, captures = graphs
    batches = [clips(embedder.device, steps) for steps in (3, 3, 4, 3, 5, 4, 3)]
    with torch.inference_mode():
        results = [embedder(*batch) for batch in batches[:3]]
    results += [embedder(*batch) for batch in batches[3:]]
    assert len(captures) == 2  # the shapes that came again
    embedder.uses_graphs = False
    torch.testing.assert_close(results, [embedder(*batch) for batch in batches])


def test_large_batches_and_forgotten_shapes_are_not_captured(graphs, monkeypatch):
    embedder, captures = graphs
    monkeypatch.setattr(module, "GRAPH_FRAMES", 18)
    for steps in (10, 10, *range(1, 10), 1):
        embedder(*clips(embedder.device, steps))
    assert captures == []


@pytest.mark.parametrize("factor", [1.01, torch.nan, torch.inf])
def test_a_graph_that_replays_wrongly_is_refused(graphs, monkeypatch, factor):
    embedder, _ = graphs
    monkeypatch.setattr("gaitformer.runtime.graphs.record", lambda work, _: (factor * work(), lambda: None))
    batch = clips(embedder.device)
    embedder(*batch)
    with pytest.raises(GaitFormerError, match=r"replay is (off|not finite)"):
        embedder(*batch)


class Rescaled(torch.nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


@pytest.mark.parametrize(
    "reason", ["hooks must run", "Rescaled does not declare", "it reads a tensor's values"]
)
def test_a_model_that_cannot_be_captured_says_so_and_runs_plainly(graphs, reason):
    embedder, captures = graphs
    embedder.model.backbone.stages.append(layer := Rescaled())
    layer.replayable = "declare" not in reason
    if "hooks" in reason:
        layer.register_forward_hook(lambda *_: None)
    batches = [clips(embedder.device) for _ in range(3)]
    with pytest.warns(UserWarning, match=f"without CUDA graphs, since {reason}") as warned:
        results = [embedder(*batch) for batch in batches]
    assert len(warned) == 1 and captures == []
    torch.testing.assert_close(results, [embedder(*batch) for batch in batches])


def test_a_graph_that_could_not_be_checked_is_not_kept(graphs):
    embedder, captures = graphs
    frames, *timing = clips(embedder.device)
    assert all(embedder(frames * torch.nan, *timing).isnan().all() for _ in range(2))
    assert all(embedder(frames, *timing).isfinite().all() for _ in range(2))
    assert len(captures) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graph_outlives_others_from_its_stream(graphs):
    """PyTorch hands out 32 streams in turn, and frees a stream's cuBLAS workspace with any of its graphs."""
    embedder, _ = graphs
    batch = clips(embedder.device)
    expected = [embedder(*batch) for _ in range(2)][1]
    matrix = torch.randn(64, 64, device=embedder.device)
    for _ in range(40):
        module.Graph(lambda x: x @ x, (matrix,), embedder.device)
    torch.cuda.empty_cache()
    assert torch.equal(embedder(*batch), expected)
