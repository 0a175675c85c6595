"""Each kernel, against ONNX's own node tests or against ONNX Runtime."""

import numpy
import pytest
import torch

import halfwatch
import node_cases
import onnx
from halfwatch._onnx import foreign, ops
from onnx_graphs import distance, loaded, model, noise, under_runtime


def test_the_node_tests_of_onnx_pass_under_a_watch(tmp_path):
    outcomes = {case.name: node_cases.outcome(case, tmp_path) for case in node_cases.cases()}
    failed = {
        name: why for name, (result, why) in outcomes.items() if result not in node_cases.GOOD
    }
    assert len(outcomes) > 1500 and failed == {}


def test_the_node_tests_would_notice_a_wrong_kernel(tmp_path, monkeypatch):
    monkeypatch.setitem(ops.KERNELS, "Sin", ops.KERNELS["Cos"])
    case = next(case for case in node_cases.cases() if case.name == "test_sin")
    assert node_cases.outcome(case, tmp_path)[0] == "wrong"


def one_node(op, inputs, outputs, opset=21, **attributes):
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: numpy.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    results = [f"y{i}" if wanted else "" for i, wanted in enumerate(outputs)]
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node(op, names, results, domain=domain, **attributes)],
        "one",
        [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
    )
    imports = [make.make_opsetid("", opset), make.make_opsetid("com.microsoft", 1)]
    return make.make_model(graph, opset_imports=imports, ir_version=10), feeds


def some(*shape):
    return noise(*shape, seed=sum(shape) + len(CASES) + next(SEEDS))


def int32(values):
    return numpy.array(values, "i4")


CASES, SEEDS = [], iter(range(10_000))
ONE, TWO, THREE = [1], [1, 1], [1, 1, 1]


def case(op, inputs, outputs=ONE, **attributes):
    CASES.append(pytest.param(op, inputs, outputs, attributes, id=op.rpartition(".")[2]))


def fused(op, *rest, **attributes):
    case(f"com.microsoft.{op}", *rest, **attributes)


X, ROW, KEEP = some(2, 3, 32), some(32), int32([[1, 1, 1], [1, 1, 0]])
COS, SIN = numpy.cos(some(9, 8)), numpy.sin(some(9, 8))
case("SimplifiedLayerNormalization", [X, ROW], epsilon=1e-3)
fused("SkipLayerNormalization", [X, some(2, 3, 32), ROW, some(32), some(32)], [1, 0, 0, 1])
fused("SkipSimplifiedLayerNormalization", [X, some(3, 32), ROW, some(32)], [1, 0, 0, 1])
TABLES = [some(5, 32), some(4, 32), some(2, 32)]
fused("EmbedLayerNormalization", [KEEP * 3, KEEP, *TABLES, ROW, some(32), KEEP], THREE)
fused("Gelu", [X])
fused("BiasGelu", [X, ROW])
fused("FastGelu", [X, ROW])
fused("QuickGelu", [X], alpha=1.5)
fused("FusedMatMul", [X, some(2, 5, 32)], alpha=0.3, transB=1)
fused("FusedMatMul", [some(3, 2, 4), some(2, 4, 5)], transBatchA=1)
PACKED = [X, some(32, 96) / 5, some(96)]
for mask in (None, KEEP, int32([3, 2]), int32([3, 3, 0, 1]), numpy.stack([KEEP] * 3, 1)):
    fused("Attention", [*PACKED, mask, None, some(1, 2, 3, 3)], num_heads=2)
fused("Attention", [*PACKED, None, some(2, 2, 2, 4, 16)], TWO, num_heads=2, unidirectional=1)
fused("Attention", [X, some(32, 80) / 5, some(80)], num_heads=2, qkv_hidden_sizes=[32, 32, 16])
QKV, PAST = [X, some(2, 3, 32), some(2, 3, 32)], [some(2, 2, 4, 16), some(2, 2, 4, 16)]
fused("MultiHeadAttention", [*QKV, some(96), KEEP, some(2, 2, 3, 3)], num_heads=2, scale=1.0)
fused("MultiHeadAttention", [*QKV, None, None, None, *PAST], THREE, num_heads=2, unidirectional=1)
fused("MultiHeadAttention", [X, *PAST], num_heads=2)
GROUPS = dict(num_heads=2, kv_num_heads=1)
KV = [some(2, 3, 16), some(2, 3, 16)]
fused("GroupQueryAttention", [X, *KV, None, None, int32([2, 2]), int32(3)], THREE, **GROUPS)
fused(
    "GroupQueryAttention",
    [
        some(1, 2, 64),
        None,
        None,
        some(1, 1, 4, 16),
        some(1, 1, 4, 16),
        int32([5]),
        int32(6),
        COS,
        SIN,
    ],
    THREE,
    **GROUPS,
    do_rotary=1,
    local_window_size=3,
    softcap=2.0,
)
fused("RotaryEmbedding", [X, numpy.array([2]), COS, SIN])
fused("RotaryEmbedding", [some(2, 2, 3, 16), KEEP.astype("i8") * 4, COS, SIN], interleaved=1)
fused(
    "RotaryEmbedding",
    [X, numpy.array([1]), COS[:, :4], SIN[:, :4]],
    num_heads=2,
    rotary_embedding_dim=8,
)
BYTES = numpy.random.default_rng(0).integers(0, 256, (6, 2, 8), "u1")
for zeros in (None, BYTES[:, 0, :1].copy()):
    fused("MatMulNBits", [X, BYTES, some(6, 2), zeros], K=32, N=6, bits=4, block_size=16)
for op, gates, own in (("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1})):
    weights = [some(2, 4 * gates, 32) / 5, some(2, 4 * gates, 4), some(2, 8 * gates)]
    inputs = [X, *weights, int32([2, 2, 2]), some(2, 3, 4)]
    case(op, inputs, TWO, direction="bidirectional", hidden_size=4, **own)
# Old opsets, which ONNX has no tests of.
IMAGE, ZOOM = some(1, 2, 5, 4), numpy.array([1, 1, 2, 1.5], "f4")
case("Softmax", [IMAGE], opset=9)
case("Slice", [IMAGE], opset=9, starts=[1, -3], ends=[9, -1], axes=[2, 3])
case("Pad", [IMAGE], opset=9, pads=[0, 0, 1, 2, 0, 0, 2, 1], value=3.0)
case("Clip", [IMAGE], opset=9, min=0.0)
case("TopK", [IMAGE], TWO, opset=9, k=2)
case("Upsample", [IMAGE, ZOOM], opset=9, mode="linear")
case("Resize", [IMAGE, ZOOM], opset=10)
case("Split", [IMAGE], TWO, opset=11, axis=2, split=[2, 3])
case("ReduceSum", [IMAGE], opset=11, axes=[1, -1], keepdims=0)
case("Unsqueeze", [IMAGE], opset=11, axes=[-1, 0])
POOL = dict(kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
case("AveragePool", [IMAGE], **POOL, count_include_pad=1)


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_a_kernel_gives_what_onnx_runtime_does(
    tmp_path, monkeypatch, op, inputs, outputs, attributes
):
    if node_cases.OLD_RUNTIME and "local_window_size" in attributes:
        pytest.skip("this ONNX Runtime's window is one token longer than that of later ones")
    monkeypatch.delattr(foreign.Foreign, "evaluate")  # or it would be held against itself
    proto, feeds = one_node(op, inputs, outputs, **attributes)
    wanted = under_runtime(proto, **feeds)
    module = loaded(tmp_path, proto)
    for tolerance in (1e-5, 1e-2):
        made, report = halfwatch.run(lambda: module(**feeds), module)
        assert not report.first and not report.unobserved, report
        for got, want in zip(made if isinstance(made, tuple) else [made], wanted, strict=True):
            assert distance(got, want) < tolerance
        module.half()
    assert "fp16" in {site.dtype for site in report.sites}


def test_ops_that_onnx_runtime_has_only_for_cuda_give_what_torch_does(tmp_path):
    def run(op, inputs, **attributes):
        proto, feeds = one_node(f"com.microsoft.{op}", inputs, ONE, **attributes)
        return loaded(tmp_path, proto)(**feeds)

    functional = torch.nn.functional
    x, skip, row = (torch.from_numpy(one) for one in (some(2, 3, 3, 4), some(2, 4), some(4)))
    first = (x + skip[:, None, None] + row).movedim(-1, 1)
    normed = functional.silu(functional.group_norm(first, 2, row, -row)).movedim(1, -1)
    got = run("SkipGroupNorm", [x, row, -row, skip, row], groups=2, activation=1)
    assert distance(got, normed) < 1e-5
    taps = torch.from_numpy(some(5, 2, 2, 4))
    want = functional.conv2d(x.movedim(-1, 1), taps.movedim(-1, 1)).movedim(1, -1)
    assert distance(run("NhwcConv", [x, taps]), want) < 1e-5
    gated = (x + row)[..., :2] * functional.gelu((x + row)[..., 2:])
    assert distance(run("BiasSplitGelu", [x, row]), gated) < 1e-5
    assert distance(run("BiasAdd", [x, row, x]), 2 * x + row) < 1e-5


@pytest.mark.parametrize("both_ways", [0, 1])
def test_the_relative_position_bias_is_t5s(tmp_path, both_ways):
    from transformers.models.t5.modeling_t5 import T5Attention

    table, places = some(32, 2), torch.arange(200)
    proto, feeds = one_node(
        "com.microsoft.RelativePositionBias",
        [table, 200, 200],
        ONE,
        max_distance=128,
        is_bidirectional=both_ways,
    )
    buckets = T5Attention._relative_position_bucket(places - places[:, None], bool(both_ways))
    assert (loaded(tmp_path, proto)(**feeds)[0].numpy() == table[buckets].transpose(2, 0, 1)).all()


@pytest.mark.parametrize(
    ("code", "x"),
    [
        ("y = MatMul(x, w)", [[[1] * 4096]]),
        ("y = ReduceSum(x)", [[[1] * 4096]]),
        ('y = Einsum<equation = "abc,cd->abd">(x, w)', [[[1] * 4096]]),
        ("y = Conv(x, taps)", [[[1]] * 4096]),
    ],
)
def test_fp16_accumulators_stop_counting_at_2048(tmp_path, code, x):
    weights = dict(w=numpy.ones((4096, 1), "f2"), taps=numpy.ones((1, 4096, 1), "f2"))
    proto = model(f"g (float16[A, B, C] x) => (float16[1, 1, 1] y) {{ {code} }}", **weights)
    x = numpy.array(x, "f2")
    assert loaded(tmp_path, proto)(x).item() == 4096
    narrow = loaded(tmp_path, proto, accumulate=torch.float16)
    assert narrow(x).item() == 2048
    first = halfwatch.compare(lambda: narrow(x), narrow).first
    assert first.kind == "precision_loss" and "use fp32 accumulators" in str(first)


def test_a_sum_that_overflows_only_on_its_way_is_a_finding_with_fp16_accumulators(tmp_path):
    proto = model("g (float16[N] x) => (float16[1] y) { y = ReduceMean(x) }")
    x = torch.full((100,), 1000.0).half()
    wide, narrow = (loaded(tmp_path, proto, accumulate=t) for t in (torch.float32, torch.float16))
    assert halfwatch.run(lambda: wide(x), wide)[1].ok
    first = halfwatch.run(lambda: narrow(x), narrow)[1].first
    assert (first.kind, first.op, first.scope) == ("overflow", "onnx::ReduceMean", "n_y")
