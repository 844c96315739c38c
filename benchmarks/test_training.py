import pytest

from benchmarks import gpu
from benchmarks.workloads.training import loop, step_seconds


@pytest.mark.benchmark(group="the loop, 2000 steps")
@pytest.mark.parametrize("runner", ["bare", "mansard", "ignite"])
def test_loop(benchmark, runner):
    benchmark(loop(runner))


@pytest.mark.benchmark(group="a short run; extra_info has the seconds a step")
@pytest.mark.parametrize("crop_size", [64, 256])
def test_whole_step(benchmark, real_data, crop_size):
    options = {"steps": 3, "compile": False} if benchmark.disabled else {}
    seconds = benchmark.pedantic(step_seconds, (real_data,), {"crop_size": crop_size, **options}, rounds=1)
    benchmark.extra_info["seconds_a_step"] = seconds


def test_the_gpu_table_is_made_on_the_cpu_too():
    table = list(gpu.rows("cpu", side=32, steps=3, variants={"fp32": gpu.STEPS["fp32"]}, fused=False))
    assert [row.split(",")[0] for row in table] == ["| Seven loss terms", "| A training step"]
