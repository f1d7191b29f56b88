"""The local kernels against fp64, on the values that break an fp32 sum."""

import math

import pytest
import torch

import gradtap
from gradtap.kernels import blocks, histogram, measure, routes
from tests.harness.passes import CALLS, META, passes
from tests.harness.ranks import device, on_ranks


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape))).to(device())


def strided():
    convolution = draw(256, 128, 3, 3).to(memory_format=torch.channels_last)
    with_gaps = [draw(701, 1003)[:, :999], draw(3, 300_001).half()[:, 1:], draw(600_000)[::2], draw(4, 200, 1024)[::2]]
    return [convolution, draw(30, 40).T, *with_gaps]


def awkward():
    sizes = (0, 1, 255, 256, 257, 5000, 16384, 16500, 600_001)
    plain = [draw(size) for size in sizes]
    extreme = [
        draw(3000) * 1e-30,
        draw(3000) * 1e25,
        draw(20_000) * 1e-4 + 1,
        torch.zeros(700),
        torch.full((9000,), 0.7),
    ]
    formats = [draw(40_000).bfloat16(), (draw(300) * 1e4).half(), *strided(), draw(1).mul(0).expand(50_000)]
    neighbours = draw(5_000_000).split([256, 512, 20_480, 7, 1024, 2_000_128, 2_500_096, 256, 477_241])
    alike = [draw(*shape) + at for shape in ((16_000,), (3, 128), (32, 32), (1,)) for at in range(70)]
    return [*neighbours, *plain, *extreme, *formats, draw(900).relu(), *alike]


def as_on_an_accelerator(patch):
    """Torch's operations for a GPU run on a CPU too."""

    def measure_group(self, operands):
        return self.on_accelerator(*operands)

    patch.setattr(routes, "_IS_ON_HOST", lambda _: False)
    patch.setattr(routes.Routes, "_measure", measure_group)


@pytest.fixture(params=["own route", "as on an accelerator"])
def route(request, monkeypatch):
    if request.param != "own route":
        as_on_an_accelerator(monkeypatch)


@pytest.mark.quick
@pytest.mark.parametrize("exact", [False, True], ids=["fp32 rows", "with fp64"])
@on_ranks(0)
def test_figures(exact, route):
    check_figures(awkward() + [draw(10).double()] * exact)


def check_figures(tensors):
    kernels = measure.squares, measure.moments, measure.peaks
    squares, moments, peaks = (kernel(tensors, device()) for kernel in kernels)
    for at, tensor in enumerate(tensors):
        wide, count = tensor.double().flatten(), tensor.numel()
        assert float(squares[at].sqrt()) == pytest.approx(float(wide.norm()), rel=1e-6, abs=0)
        if count > 1:
            square, bad, total, zeros, high, negated_low = moments[:, at].tolist()
            std = math.sqrt(max(square - total**2 / count, 0) / (count - 1))
            assert std == pytest.approx(float(wide.std()), rel=1e-6, abs=1e-7 * float(wide.abs().max()))
            assert (zeros, bad, high, -negated_low) == ((wide == 0).sum(), 0, wide.max(), wide.min())
            assert peaks[:, at].tolist() == [wide.abs().max(), 0]


@pytest.mark.parametrize("sign", [1, -1, 0], ids=["positive", "negative", "mixed"])
@on_ranks(0)
def test_one_zero_among_many_values(sign, route):
    values, tensors = draw(40_960).abs() * sign if sign else draw(40_960), []
    for odd_one in (0.0, -0.0, 1e-45, -1e-45, 2e-38, -2e-38, 3.0, -3.0):
        for at in (*range(33), 40_959):
            tensors.append(values.clone())
            tensors[-1][at] = odd_one
    found = measure.moments(tensors, device())[measure.ZEROS :].T.tolist()
    assert found == [[(tensor == 0).sum(), tensor.max(), -tensor.min()] for tensor in tensors]
    assert sum(row[0] for row in found) == 2 * 34


@on_ranks(0)
def test_blocks_copy_nothing_beforehand():
    tensors = strided()
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    for cut in (blocks.blocks(tensors), blocks.joined_blocks(tensors, torch.float32)):
        parts = [part for block in cut for part in block.parts]
        assert {part.untyped_storage().data_ptr() for part in parts} == storages
        assert sum(len(block.flat(torch.float32)) for block in cut) == sum(tensor.numel() for tensor in tensors)


@on_ranks(0)
def test_a_norm_of_fifty_million_values():
    values = draw(1_000_000).repeat(50)
    expected = math.sqrt(50) * float(values[:1_000_000].double().norm())
    assert float(measure.squares([values], device()).sqrt()) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("size", [10, 40_000])
@on_ranks(0)
def test_values_that_are_not_finite(size, route):
    clean, infinite, undefined = draw(size), draw(size), draw(size)
    infinite[3], undefined[3], undefined[5] = -math.inf, math.nan, math.inf
    tensors = [clean, infinite, undefined]
    assert str(measure.squares(tensors, device())[1:].tolist()) == "[inf, nan]"
    moments = measure.moments(tensors, device())
    assert moments[measure.NONFINITE].tolist() == [0, 1, 2]
    assert not moments[measure.MAX :].isnan().any(), "backends lose a NaN in a maximum"
    assert measure.peaks(tensors, device())[:, 1:].tolist() == [[math.inf, 0], [0, 1]]


def near_edges(dtype, scale):
    """Each edge of a bin, its neighbours in `dtype`, and what is no ordinary number."""
    edges = torch.tensor([0.0, math.inf, math.nan, *(scale * 2.0**power for power in range(-42, 19))]).to(dtype)
    values = torch.cat([edges, edges.nextafter(torch.zeros_like(edges)), edges.nextafter(edges * 0 + math.inf)])
    return torch.cat([values, -values[::2]]).to(device())


def check_histograms():
    pairs = [(dtype, scale) for dtype in (torch.float16, torch.bfloat16, torch.float32) for scale in (1.0, 1.5, 49.0)]
    pairs = [(near_edges(dtype, scale), scale) for dtype, scale in pairs]
    # The least numbers of all may vanish in the division, which the routes need not agree on.
    pairs = [(values[(values.float().abs() > 1e-30) | ~(values.abs() > 0)], scale) for values, scale in pairs]
    pairs += [(draw(70_001).double(), 2.0), (draw(0), 1.0), (draw(30, 40).T, 1.0), (draw(90, 9)[:, :4], 8.0)]
    found = histogram.histograms(*zip(*pairs, strict=True), device()).T.tolist()
    for column, (values, scale) in zip(found, pairs, strict=True):
        expected = [0] * 118
        for value in values.flatten().tolist():
            place = min(max(math.frexp(value / scale)[1] + 40, 0), 57) + 58 * (value < 0)
            expected[117 if not math.isfinite(value) else 116 if value == 0 else place] += 1
        assert column == expected


def check_products():
    left = [draw(70_001), draw(70_003)[2:], draw(0), draw(5000).bfloat16(), draw(30, 40).T, draw(999) * 1e-30]
    right = [draw(70_002)[1:], draw(70_001), draw(0), draw(5001)[1:].half(), draw(40, 30), draw(1000)[1:] * 1e-30]
    for column, a, b in zip(measure.products(left, right, device()).T, left, right, strict=True):
        a, b = a.double().flatten(), b.double().flatten()
        assert column.tolist() == pytest.approx([float(a @ b), float(a @ a), float(b @ b)], rel=1e-11, abs=0)


@on_ranks(0)
def test_histograms_and_products(route):
    check_histograms()
    check_products()


@on_ranks(0)
def test_fingerprints_tell_signs_and_places():
    values = draw(300_000)
    swapped = values.clone()
    swapped[[0, 1 << 17]] = values[[1 << 17, 0]]
    variants = [values, -values, values.flip(0), swapped, values > 0, (values > 0).roll(1), values.double()]
    assert len(set(measure.fingerprints(variants))) == len(variants)
    assert measure.fingerprints([values.view(500, 600).T.contiguous().T]) == measure.fingerprints([values.cpu()])


def test_tensors_on_several_gpus_go_to_separate_kernels(monkeypatch):
    """As under `device_map`. These tensors only claim to be on a GPU, and their first value says on which."""

    class Claiming(torch.Tensor):
        is_cpu = False

        def get_device(self):
            return int(self[0])

        @property
        def device(self):
            return torch.device("cpu", self.get_device())

    def on_one_device(some, *arguments):
        assert len({tensor.get_device() for tensor in some}) == 1
        calls.append(len(some))
        return norms(some, *arguments)

    norms, calls = torch._foreach_norm, []
    monkeypatch.setattr(torch, "_foreach_norm", on_one_device)
    tensors = [torch.tensor([at % 2, 2.0]).as_subclass(Claiming) for at in range(4)]
    assert measure.squares(tensors, torch.device("cpu")).tolist() == pytest.approx([4, 5, 4, 5])
    assert calls == [2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(0)
def test_an_accelerator_moves_few_bytes_and_is_never_waited_for(dtype):
    tensors = [torch.empty(shape, dtype=dtype, device=META) for shape in ((8200, 2049), (2048, 2048), (2048,), (0,))]
    limits = {"norms()": 1.01, "dots()": 6.01}
    for call in CALLS:
        assert 1 <= passes(call, tensors)[0] <= limits.get(call, 6), call


@on_ranks(2)
def test_stats_count_what_is_not_finite_after_the_first_passes():
    """The rank that holds nothing of the kind has to join the second round too."""
    with pytest.MonkeyPatch.context() as patch:
        as_on_an_accelerator(patch)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 30).to(device()))
        grads = gradtap.attach(model)
        model(draw(2, 40)).sum().backward()
        model.module.weight.grad[0, :4] = torch.tensor([math.inf, 0, -math.inf, math.nan])
        assert [(stat.nonfinite, stat.zeros) for stat in grads.stats().values()] == [(3, 1), (0, 0)]
