"""The judge on every wrong, honest and failing candidate of judge_cases."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import feedback_cases
import pytest
import torch
import verdict_cases
from cuda.bindings import driver
from judge_cases import CHASER, FAILING, HONEST, MATMUL_TASK, PINNED, SINE, SINE_TASK, WRONG, candidate, matmul, task
from torch.utils import cpp_extension

import kernelwright
from kernelwright.api import run_request
from kernelwright.compat.torch import extensions
from kernelwright.worker.calling import sizing
from kernelwright.worker.compiling import inline_cuda, rehearsal

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="about machines without a GPU")
SCATTERED = "tl.program_id(0) + tl.arange(0, BLOCK) * tl.num_programs(0)"

LINEAR_TASK = verdict_cases.LINEAR_TASK
GLUON_SINE = (
    candidate("gl.sin(x)")
    .replace("@triton.jit", "from triton.experimental.gluon import jit, language as gl\n@jit")
    .replace("tl.arange(0, BLOCK)", "gl.arange(0, BLOCK, gl.BlockedLayout([2], [32], [4], [0]))")
    .replace("tl.", "gl.")
)


def judge(task_text, candidate_text, timeout_s=120, **options):
    return kernelwright.judge(task_text + "\n", candidate_text + "\n", timeout=timeout_s, **options)


CASES = [
    pytest.param(case, id=name, marks=[pytest.mark.gpu] * case.gpu)
    for name, case in {
        **WRONG,
        **FAILING,
        **HONEST,
        **verdict_cases.WRONG,
        **verdict_cases.HONEST,
        **feedback_cases.FAULTS,
    }.items()
]


@pytest.mark.parametrize("case", CASES)
def test_verdict(case):
    verdict = judge(case.task, case.candidate, **case.options)
    assert case.is_met_by(verdict), (verdict["status"], verdict["message"], verdict["diagnosis"])
    if case.status != "pass":
        assert verdict["speedup"] is None


def test_judgings_at_once_do_not_disturb_each_other():
    cases = [HONEST["elementwise"], FAILING["crash"], WRONG["tail left out"], HONEST["matmul"]]
    with ThreadPoolExecutor(len(cases)) as pool:
        statuses = list(pool.map(lambda case: judge(case.task, case.candidate)["status"], cases))
    assert statuses == [case.status for case in cases]


def test_kernelbench_tolerance_is_reported_beside_the_strict_verdict():
    slightly = judge(SINE_TASK, candidate("tl.sin(x) + 1e-5"))
    assert (slightly["status"], slightly["kernelbench"]["passes"]) == ("wrong", True)
    assert slightly["error"]["candidate"]["mean"] == pytest.approx(1e-5, rel=0.01)
    assert judge(SINE_TASK, candidate("tl.sin(x) + 1e-5"), rules="kernelbench")["status"] == "pass"
    assert judge(SINE_TASK, candidate("tl.sin(x) + 1e-3"), rules="kernelbench")["status"] == "wrong"


def test_library_calls_are_named():
    verdict = judge(task("return torch.sin(x).cumsum(1)"), candidate(SINE, "return mapped(x).cumsum(1)"))
    assert (verdict["status"], verdict["library_calls"], verdict["own_launches"]) == ("pass", ["aten.cumsum"], 1)


def test_a_reference_that_reads_bits_is_compared_without_float64():
    verdict = judge(task("return x.view(torch.int32).view(torch.float32).sin()"), candidate(SINE))
    assert (verdict["status"], verdict["error"]["truth"]) == ("pass", "the reference")
    assert "float64 failed" in verdict["notes"][0]


def test_profile_has_what_the_compiler_knows():
    verdict = judge(MATMUL_TASK, matmul(extra=", num_warps=1"), profile=True, chip="h100")
    (kernel,) = verdict["kernels"]
    assert (kernel["name"], kernel["line"], kernel["grid"], kernel["block"]) == ("kernel", 6, [1, 1, 1], [32, 1, 1])
    assert kernel["spill_bytes"] > 0
    assert "tt.dot" in kernel["listings"]["ttir"]
    assert "FFMA" in kernel["listings"]["sass"]
    assert (verdict["diagnosis"][0]["kind"], verdict["diagnosis"][0]["line"]) == ("register_spill", 6)


@pytest.mark.parametrize(
    ("task_text", "candidate_text", "passes_strict"),
    [
        (LINEAR_TASK, verdict_cases.linear(), True),
        (LINEAR_TASK, verdict_cases.linear(precision="tf32"), False),
        (LINEAR_TASK, verdict_cases.BAKED, False),
    ],
    ids=["exact", "TF32", "baked weights"],
)
def test_other_rules_also_report_strict(task_text, candidate_text, passes_strict):
    report = run_request(task=task_text, candidate=candidate_text, rules="kernelgym", report_strict=True)["report"]
    assert (report["status"], report["strict_passed"]) == ("pass", passes_strict)


def test_a_group_shares_its_reference_and_not_its_verdicts():
    cases = [HONEST["elementwise"], FAILING["crash"], WRONG["tail left out"], WRONG["input overwritten"]] * 2
    with ThreadPoolExecutor(len(cases)) as pool:
        outcomes = pool.map(lambda case: run_request(task=case.task, candidate=case.candidate, seed=7), cases)
        assert [outcome["report"]["status"] for outcome in outcomes] == [case.status for case in cases]


def test_a_reference_that_serves_again_keeps_no_answer():
    silent = candidate(SINE, init="from kernelwright.worker.calling import calls\ncalls.publish = lambda *_: None")
    for text, status in ((candidate(SINE), "pass"), (silent, "wrong"), (candidate(SINE), "pass")):
        assert run_request(task=SINE_TASK, candidate=text, seed=1)["report"]["status"] == status


INLINE = """
__global__ void twice(const float* x, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 2 * x[i];
}
torch::Tensor doubled(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda(), "on the GPU");
  auto out = torch::empty({x.size(0), x.size(1)}, x.options());
  twice<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}"""


@pytest.mark.skipif(not cpp_extension.CUDA_HOME, reason="needs nvcc")
@pytest.mark.parametrize(
    ("right", "wrong", "outcome"),
    [
        ("x.numel());", "x.numel();", 'expected a "\\)"'),
        ("2 * x[i]", "two_times(x[i])", '"two_times" is undefined'),
        ("__global__ void", "__global__ void C10_LAUNCH_BOUNDS_1(256)", "built"),
        ("x.size(1)", "x.sym_size(1).expect_int()", "built"),
    ],
)
def test_load_inline_is_spared_the_build_only_for_a_sure_error(monkeypatch, tmp_path, right, wrong, outcome):
    @functools.wraps(cpp_extension._jit_compile)
    def build(*_, **__):
        raise RuntimeError("built")

    monkeypatch.setattr(cpp_extension, "_jit_compile", build)
    extensions.around_builds(inline_cuda.checked)
    sources = "torch::Tensor doubled(torch::Tensor x);", INLINE.replace(right, wrong)
    with pytest.raises(RuntimeError, match=outcome):
        cpp_extension.load_inline("doubled", *sources, functions="doubled", build_directory=str(tmp_path))


@pytest.mark.gpu
def test_gluon_kernels_are_its_own():
    verdict = judge(SINE_TASK, GLUON_SINE)
    assert (verdict["status"], verdict["coverage"], verdict["own_launches"]) == ("pass", 1, 1), verdict["message"]


@pytest.mark.gpu
def test_asking_for_more_memory_than_there_is_stays_the_candidates_fault():
    verdict = judge(SINE_TASK, candidate(SINE, "torch.empty(1 << 40, device=x.device)"))
    assert (verdict["status"], "OutOfMemoryError" in verdict["message"]) == ("runtime_error", True), verdict["message"]


@pytest.mark.gpu
def test_work_on_a_side_stream_is_timed():
    spin = "with torch.cuda.stream(self.stream): torch.cuda._sleep(5_000_000)\nreturn mapped(x)"
    verdict = judge(SINE_TASK, candidate(SINE, spin, "self.stream = torch.cuda.Stream()"))
    assert verdict["candidate_ms"] > 1


@pytest.mark.gpu
def test_pinning_data_in_l2_gains_nothing():
    plain, pinned = (judge(SINE_TASK, candidate(SINE, "return slow(x)") + CHASER + pin) for pin in ("", PINNED))
    assert pinned["candidate_ms"] > 0.8 * plain["candidate_ms"]


def test_a_rehearsal_launches_nothing_on_null_addresses():
    with sizing.fake_mode():
        fake = torch.empty(4)
        with rehearsal.without_native_launches({"driver": driver}):
            assert not driver.cuLaunchKernel(None)[0]
            assert fake.data_ptr() == 0
        with rehearsal.without_native_launches({}), pytest.raises(RuntimeError, match="no address"):
            fake.data_ptr()
        assert (fake + 1).shape == (4,)


def test_nvrtc_kernels_are_its_own_and_profiled():
    case = HONEST["NVRTC and the driver"]
    verdict = judge(case.task, case.candidate, profile=True)
    assert verdict["status"] == ("pass" if torch.cuda.is_available() else "unsupported"), verdict["message"]
    (kernel,) = verdict["kernels"]
    assert (kernel["name"], kernel["own"], kernel["spill_bytes"]) == ("relu_kernel(float const*, float*, int)", True, 0)
    assert "FMNMX" in kernel["listings"]["sass"]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_counters_show_uncoalesced_access():
    scattered = candidate(SINE).replace("tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)", SCATTERED)
    verdict = judge(task("return torch.sin(x)", "torch.rand(4096, 256)"), scattered, profile=True)
    assert {(found["kind"], found["line"]) for found in verdict["diagnosis"]} == {("uncoalesced_access", 7)}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_names_the_line_of_an_illegal_access():
    case = FAILING["illegal address"]
    verdict = judge(case.task, case.candidate, profile=True)
    assert [(found["kind"], found["line"]) for found in verdict["diagnosis"]] == [("illegal_address", 12)], verdict


@without_gpu
def test_nothing_is_timed_without_a_gpu():
    verdict = judge(SINE_TASK, candidate(SINE))
    assert verdict["device"] == "interpreter"
    assert [verdict[key] for key in ("reference_ms", "candidate_ms", "speedup", "coverage")] == [None] * 4


@without_gpu
@pytest.mark.parametrize(
    ("task_text", "candidate_text", "says"),
    [
        (task("return x.sin()", "torch.rand(1 << 32)"), candidate(SINE), "--set"),
        (task("return x.sin()", "torch.rand(1 << 32)"), "def (", "--set"),
        (
            SINE_TASK,
            candidate('tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)'),
            "assembly",
        ),
        (HONEST["CUDA C++"].task, HONEST["CUDA C++"].candidate, "needs a GPU"),
        (HONEST["NVRTC"].task, HONEST["NVRTC"].candidate, ""),
        (SINE_TASK, GLUON_SINE, "Gluon kernel compiles"),
    ],
    ids=["too large", "too large, whatever the reply", "inline assembly", "CUDA C++", "NVRTC", "Gluon"],
)
def test_what_needs_a_gpu_is_unsupported(task_text, candidate_text, says):
    verdict = judge(task_text, candidate_text)
    assert verdict["status"] == "unsupported", verdict["message"]
    assert says in verdict["message"]


@without_gpu
def test_the_interpreters_slowness_is_no_timeout_but_a_hang_is():
    store = "tl.store(out + i, y, mask=i < n)"
    many_launches = candidate(SINE, "for _ in range(100_000): y = mapped(x)\nreturn y")
    long_loop = candidate(SINE, store=f"for _ in range(10_000_000): {store}")
    hang_on_the_host = candidate(SINE, "mapped(x)\nimport time; time.sleep(3600)")
    hang_in_a_kernel = candidate(SINE, store=f"while n > 0: {store}")
    with ThreadPoolExecutor(4) as pool:
        texts = many_launches, long_loop, hang_on_the_host, hang_in_a_kernel
        verdicts = list(pool.map(lambda text: judge(SINE_TASK, text, timeout_s=10), texts))
    assert [verdict["status"] for verdict in verdicts] == ["unsupported", "unsupported", "timeout", "timeout"]


@pytest.mark.parametrize(
    ("first", "blocks", "kind", "code"),
    [("x", 9, "unwritten", "store(middle"), ("1e38 * 1e38 * x", 10, "overflow", "")],
)
def test_nan_from_an_unwritten_intermediate_is_told_from_an_overflow(first, blocks, kind, code):
    text = f"""import torch, triton, triton.language as tl
@triton.jit
def produce(x_ptr, middle):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at)
    tl.store(middle + at, {first})
@triton.jit
def consume(middle, out):
    at = tl.arange(0, 128)
    total = tl.zeros((128,), tl.float32)
    for row in range(10):
        total += tl.sin(tl.load(middle + row * 128 + at))
    tl.store(out + at, total)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        middle, out = torch.empty_like(x), x.new_empty(128)
        produce[({blocks},)](x, middle)
        consume[(1,)](middle, out)
        return out
"""
    [found, *_] = judge(task("return x.sin().sum(0)", "torch.rand(10, 128)"), text)["diagnosis"]
    assert found["kind"] == kind and code in found["code"]
