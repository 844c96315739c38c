"""Each term, each kernel and the sum, forward and backward."""

import pytest
import torch

import losses
from benchmarks.workloads.losses import COEFS, frame_field_loss
from losses.crossfield import misalignment
from losses.stencils import laplacian, scharr

KERNELS = {
    "scharr": lambda x: torch.add(*scharr(x)),
    "laplacian": laplacian,
    "misalignment": lambda x: misalignment({"crossfield": x}, x[:, 0], x[:, 1]),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["eager", "compiled"])
def compiled(request, benchmark, device):
    if request.param == "compiled" and not losses.can_compile(device):
        pytest.skip("needs a compiler")
    # With timing off, the point is only that each benchmark runs, and their graphs take minutes to compile.
    return request.param == "compiled" and not benchmark.disabled


@pytest.fixture(params=[(2, 64), (8, 256)], ids=["2x64", "8x256"])
def size(request):
    return request.param


@pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
def test_sum(benchmark, size, compiled, channels_last, device):
    benchmark(frame_field_loss(tuple(COEFS), *size, compiled, channels_last, device))


@pytest.mark.parametrize("term", COEFS)
def test_term(benchmark, term, size, compiled, device):
    benchmark(frame_field_loss((term,), *size, compiled, device=device))


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(benchmark, name, size, compiled, device):
    samples, side = size
    kernel = torch.compile(KERNELS[name], dynamic=False) if compiled else KERNELS[name]
    x = torch.randn(samples, 4, side, side, device=device, requires_grad=True)
    gradient = torch.randn_like(kernel(x))

    def work():
        torch.autograd.grad(kernel(x), x, gradient)
        if device == "cuda":
            torch.cuda.synchronize()

    work()
    benchmark(work)
