"""knnmt.ops.mix against the same formula in float64."""

import emulated_gpu
import numpy as np
import pytest
import torch

from knnmt import InputError, _core, ops
from knnmt.devices import cuda_module

TYPES = [torch.float32, torch.float16, torch.bfloat16]


def expected(logits, distances, tokens, temperature, weight, normalized=False):
    logits, distances, tokens = logits.cpu().double(), distances.cpu().double(), tokens.cpu().long()
    model = logits.exp() if normalized else logits.softmax(-1)
    weight = torch.as_tensor(weight).cpu().double().expand(len(logits))
    mixed = model.clone()
    for row in range(len(logits)):
        found = (tokens[row] >= 0) & distances[row].isfinite()
        if found.any():
            votes = (-distances[row, found] / temperature).softmax(-1)
            knn = torch.zeros_like(model[row]).index_add_(0, tokens[row, found], votes)
            mixed[row] = weight[row] * knn + (1 - weight[row]) * model[row]
    return mixed.log()


def make_case(rows, vocabulary, k, dtype=torch.float32, seed=0):
    """Tokens repeat, some neighbours are missing, and the last row has none."""
    torch.manual_seed(seed)
    logits = (4 * torch.randn(rows, vocabulary)).to(dtype)
    distances = (300 + 60 * torch.rand(rows, k)).to(dtype)
    tokens = torch.randint(vocabulary, (rows, k))
    tokens[:, k // 2 :] = tokens[:, : k - k // 2].clone()
    tokens[0, 0], tokens[1, 0] = 0, vocabulary - 1
    tokens[2, ::3] = -1
    distances[3, ::2] = torch.inf
    tokens[-1] = -1
    return logits, distances, tokens


def assert_matches(got, wanted):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=1e-5, atol=2e-5)


@pytest.fixture
def place(device, monkeypatch):
    """Moves tensors to where `mix` is to run. The emulator works on them where they are."""
    if device == "cuda" and emulated_gpu.is_installed():
        monkeypatch.setattr(_core.DenseOp, "run_on_host", lambda op: cuda_module().mix(op, 0, 0))
        device = "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return lambda *tensors: [tensor.to(device) for tensor in tensors]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    ("vocabulary", "k"), [(1, 1), (7, 3), (1000, 1024), (4099, 33), (32_128, 64), (260_000, 8)]
)
def test_matches_the_formula(place, dtype, vocabulary, k):
    weight = torch.tensor([0, 1, 0.3, 0.999, 1e-4, 1])
    *case, weight = place(*make_case(6, vocabulary, k, dtype), weight)
    out = torch.full_like(case[0], torch.nan, dtype=torch.float32)
    assert ops.mix(*case, 10.0, weight, out=out) is out
    assert_matches(out, expected(*case, 10.0, weight))
    assert torch.equal(out, ops.mix(*case, 10.0, weight))


def test_log_probabilities_are_taken_as_they_are(place):
    logits, *found = place(*make_case(5, 501, 8))
    lowered = logits.log_softmax(-1) - 1
    wanted = expected(lowered, *found, 5, 0.5, normalized=True)
    assert_matches(ops.mix(lowered, *found, 5, 0.5, normalized=True), wanted)


def test_banned_logits_and_a_cold_temperature(place):
    logits, distances, tokens = make_case(5, 700, 4)
    logits[:, :300] = -torch.inf
    distances[:, :2] = 200
    case = place(logits, distances * 1000, tokens.int())
    assert_matches(ops.mix(*case, 1e-3, 0.5), expected(*case, 1e-3, 0.5))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_views_need_no_copy(place, dtype):
    logits, distances, tokens = place(*make_case(10, 1030, 12, dtype))
    case = logits[::2, 3:], distances[::2, ::2], tokens.T.contiguous().T[::2, :6].clamp(max=1026)
    (canvas,) = place(torch.full((5, 1040), 7.0))
    ops.mix(*case, 8, 0.25, out=canvas[:, 2:1029])
    assert_matches(canvas[:, 2:1029], expected(*case, 8, 0.25))
    assert (canvas[:, :2] == 7).all() and (canvas[:, 1029:] == 7).all()


def test_in_place(place):
    logits, *found = place(*make_case(5, 3001, 16))
    wanted = expected(logits, *found, 8, 0.6)
    ops.mix(logits, *found, 8, 0.6, out=logits)
    assert_matches(logits, wanted)


def test_unchecked_tokens_out_of_range_count_as_missing(place):
    logits, distances, tokens = place(*make_case(5, 50, 4))
    tokens[:, 1] = -1
    wanted = expected(logits, distances, tokens, 8, 0.6)
    for row, token in enumerate([50, 2**32 + 1, -7, 2**31]):
        tokens[row, 1] = token
    assert_matches(ops.mix(logits, distances, tokens, 8, 0.6, check=False), wanted)


def test_no_rows(place):
    case = [each[:0] for each in place(*make_case(5, 50, 4))]
    assert ops.mix(*case, 8, 0.6).shape == (0, 50)


def test_numpy_arrays_may_be_read_only():
    case = make_case(5, 300, 4, torch.float16)
    arrays = [each.numpy() for each in case]
    for array in arrays:
        array.flags.writeable = False
    got = ops.mix(*arrays, np.float32(8), np.float32(0.5))
    assert_matches(torch.from_numpy(got), expected(*case, 8, 0.5))


def test_every_float16_is_widened_exactly(place):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)[None]
    case = place(halves[:, ~halves[0].isnan()], torch.zeros(1, 1), torch.tensor([[-1]]))
    assert torch.equal(ops.mix(*case, 1, 0.5, normalized=True), case[0].float())


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch and a GPU")


@needs_gpu
def test_cuda_work_runs_on_the_caller_s_stream():
    logits, *found = (each.cuda() for each in make_case(5, 3001, 16))
    late = torch.zeros_like(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        got = ops.mix(late.copy_(logits), *found, 8, 0.6, check=False)
    torch.cuda.synchronize()
    assert_matches(got, expected(logits, *found, 8, 0.6))


@needs_gpu
def test_cuda_arrays_of_cupy():
    cupy = pytest.importorskip("cupy")
    case = make_case(5, 3001, 16, torch.float16)
    with cupy.cuda.Stream(non_blocking=True):
        got = ops.mix(*(cupy.asarray(each.numpy()) for each in case), 8, 0.6).get()
    assert_matches(torch.from_numpy(got), expected(*case, 8, 0.6))


@needs_gpu
def test_cuda_and_host_arrays_do_not_mix():
    logits, *found = make_case(5, 50, 4)
    with pytest.raises(InputError, match="one device"):
        ops.mix(logits.cuda(), *found, 8, 0.6)


READ_ONLY = np.zeros((5, 50), np.float32)
READ_ONLY.flags.writeable = False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": [[0.0]]}, "logits as a NumPy, torch or CuPy array"),
        ({"logits": torch.zeros(50)}, "logits of shape"),
        ({"logits": torch.zeros(5, 0)}, "logits of shape"),
        ({"logits": torch.zeros(5, 50).double()}, "logits as float32.*float64"),
        ({"logits": torch.zeros(50, 5).T}, "contiguous rows"),
        ({"logits": torch.zeros(5, 50, requires_grad=True)}, "detach"),
        ({"logits": torch.zeros(5, 50, device="meta")}, "on the CPU or a CUDA GPU"),
        ({"logits": np.zeros((5, 50), ">f4")}, "cannot use logits"),
        ({"distances": torch.zeros(4, 4)}, "distances of shape"),
        ({"distances": torch.zeros(5, 1025)}, "1 to 1024"),
        ({"tokens": torch.zeros(5, 3).long()}, "tokens of shape"),
        ({"tokens": torch.zeros(5, 4)}, "int32 or int64"),
        ({"tokens": torch.full((5, 4), 50)}, "from -1 to 49, got 50"),
        ({"tokens": torch.full((5, 4), -2)}, "from -1 to 49, got -2"),
        ({"temperature": 0}, "positive temperature"),
        ({"temperature": float("nan")}, "positive temperature"),
        ({"weight": 1.5}, "weight from 0 to 1"),
        ({"weight": torch.zeros(4)}, "weight of shape"),
        ({"weight": torch.full((5,), torch.nan)}, "weights from 0 to 1"),
        ({"out": torch.zeros(5, 50).half()}, "out as float32"),
        ({"out": torch.zeros(1, 50).expand(5, 50)}, "do not overlap"),
        ({"out": READ_ONLY}, "writable"),
    ],
)
def test_mistakes_are_input_errors(change, message):
    given = dict(zip(["logits", "distances", "tokens"], make_case(5, 50, 4), strict=True))
    with pytest.raises(InputError, match=message):
        ops.mix(**given | {"temperature": 10, "weight": 0.5} | change)
