"""Reading ONNX files as they come, and what a watch says of them."""

import copy
import json

import numpy
import pytest
import torch

import halfwatch
import onnx
from onnx_graphs import (
    LOUD,
    QUIET,
    converted,
    distance,
    loaded,
    model,
    noise,
    norm,
    under_reference,
    under_runtime,
)

BIG = numpy.full(2, 300, "f2")


def first(module, *inputs, **options):
    return halfwatch.run(lambda: module(*inputs), module, **options)[1].first


def test_a_converted_file_really_runs_in_fp16_and_a_finding_names_its_node(tmp_path):
    narrow = loaded(tmp_path, converted(norm()))
    output, report = halfwatch.run(lambda: narrow(x=LOUD), narrow)
    assert torch.equal(output.isnan() | (output == 0), torch.ones(5, 8, dtype=torch.bool))
    found = report.first
    assert (found.kind, found.op, found.scope) == ("overflow", "onnx::Pow", "n_squares")
    assert "keep node 'n_squares' .. node 'n_root' in fp32" in str(found)
    for text in (report.to_table(), report.to_json(), report.to_html(), str(report)):
        assert "onnx::Pow" in text and "n_squares" in text and "aten::" not in text
    with pytest.raises(AssertionError, match="n_squares"):
        halfwatch.testing.assert_no_overflow(lambda: narrow(LOUD), narrow)
    with pytest.raises(halfwatch.FindingError):
        first(narrow, LOUD, on_finding="raise")
    assert halfwatch.compare(lambda: narrow(LOUD), narrow).first.scope == "n_squares"
    assert first(narrow, QUIET) is None
    assert first(narrow, LOUD, allow="Pow@n_squares") is None


def test_a_forecast_converts_the_graph_and_puts_it_back(tmp_path):
    wide = loaded(tmp_path, norm())
    before = wide(LOUD)
    for holder in (wide, torch.nn.Sequential(wide)):
        report = halfwatch.forecast(lambda: holder(torch.from_numpy(LOUD)), model=holder)  # noqa: B023
        assert (report.first.op, report.first.scope) == ("onnx::Pow", "n_squares")
        assert report.sites[0].headroom < 0
    assert torch.equal(wide(LOUD), before) and first(wide, LOUD) is None
    assert halfwatch.forecast(lambda: wide(LOUD), torch.bfloat16, wide).ok
    quiet = halfwatch.forecast(lambda: wide(QUIET), model=wide)
    room = numpy.log2(65504 / ((QUIET @ noise(8, 8)) ** 2).max())
    assert quiet.ok and quiet.sites[0].headroom == pytest.approx(room, abs=0.01)


def test_half_converts_the_graph_of_a_copy_and_no_other_device_is_taken(tmp_path):
    wide = loaded(tmp_path, norm())
    narrow = copy.deepcopy(wide).half()
    assert first(narrow, torch.from_numpy(LOUD).half()).scope == "n_squares"
    assert first(wide.cpu(), LOUD) is None
    with pytest.raises(halfwatch.Error, match="runs on the CPU"):
        wide.to("meta")


@pytest.mark.parametrize(
    ("code", "x", "is_ok"),
    [
        ("c = Constant<value = float {1e6}>()\n y = Div(x, c)", 3e4, False),
        ("c = Constant<value = float {1e-12}>()\n d = Add(x, c)\n y = Div(x, d)", 0, False),
        ("c = Constant<value = float {1e-12}>()\n d = Add(x, c)\n y = Div(x, d)", 1, True),
        ("c = Constant<value = float {-3e38}>()\n d = Mul(x, c)\n y = Softmax(d)", 0, True),
        ("c = Constant<value = float {3e38}>()\n y = Min(x, c)", 1, True),
        ("y = Relu(x)", 1e5, False),
    ],
)
def test_a_forecast_judges_what_constants_and_inputs_lose(tmp_path, code, x, is_ok):
    wide = loaded(tmp_path, model(f"g (float[2] x) => (float[2] y) {{ {code} }}"))
    report = halfwatch.forecast(lambda: wide(torch.full((2,), float(x))), model=wide)
    assert report.ok == is_ok and bool(report.first) != is_ok, report


LOOP = """
g (float16[2] x, int64 n) => (float16[2] y, float16[N, 2] all) {
  y, all = Loop(n, "", x) <body = b (int64 i, bool go, float16[2] s) => (bool on, float16[2] t, float16[2] u) {
    on = Identity(go)
    t = Mul(s, x)
    u = Identity(s)
  }>
}"""  # noqa: E501
BRANCH = """
g (float16[2] x, int64 n) => (float16[2] y) {
  c = Cast<to = 9>(n)
  y = If(c) <
    then_branch = a () => (float16[2] t) { t = Mul(x, x) },
    else_branch = b () => (float16[2] e) { e = Neg(x) }>
}"""
SCAN = """
g (float16[2] x, int64 n) => (float16 y) {
  one = Cast<to = 10>(n)
  y = Scan(one, x) <num_scan_inputs = 1, body = b (float16 s, float16 v) => (float16 t) {
    t = Mul(s, v)
  }>
}"""


@pytest.mark.parametrize("text", [LOOP, BRANCH, SCAN])
def test_a_fault_in_a_subgraph_is_named_there(tmp_path, text):
    module = loaded(tmp_path, model(text))
    assert first(module, BIG, 1).scope == "n_t"
    assert first(module, BIG, 0) is None


def test_a_local_functions_node_is_named_after_its_caller(tmp_path):
    text = """
    g (float16[2] x) => (float16[2] y) {
      [small] h = local.Scaled<by = 1e-4>(x)
      [large] y = local.Scaled<by = 1e4>(h)
    }
    <domain: "local", opset_import: ["" : 21]>
    Scaled <by> (a) => (b) {
      c = Constant<value_float: float = @by>()
      k = CastLike(c, a)
      [scale] s = Mul(a, k)
      [again] b = Mul(s, a)
    }"""
    assert first(loaded(tmp_path, model(text)), BIG).scope == "large/scale"


def test_nodes_without_names_or_with_the_same_are_told_apart_by_their_outputs(tmp_path):
    proto = converted(norm())
    for name, scope in (("", "Pow:squares"), ("same", "same:squares")):
        for node in proto.graph.node:
            node.name = name
        proto.graph.node.reverse()
        assert first(loaded(tmp_path, proto), LOUD).scope == scope


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_finding_has_the_line_that_the_exporter_left(tmp_path, dynamo):
    class Square(torch.nn.Module):
        def forward(self, x):
            return x * x

    x = torch.from_numpy(BIG)
    torch.onnx.export(Square().eval(), (x,), tmp_path / "a.onnx", dynamo=dynamo, verbose=not dynamo)
    line = Square.forward.__code__.co_firstlineno + 1
    assert first(halfwatch.load_onnx(tmp_path / "a.onnx"), x).source == f"{__file__}:{line}"


def test_a_name_stays_text(tmp_path):
    proto = converted(norm())
    name = "</script>\x1b[31m\n{é}"
    next(node for node in proto.graph.node if node.op_type == "Pow").name = name
    module = loaded(tmp_path, proto)
    report = halfwatch.run(lambda: module(LOUD), module)[1]
    assert json.loads(report.to_json())["findings"][0]["scope"] == name
    assert "\x1b" not in str(report) and name not in report.to_html()


def test_a_quantised_pair_runs_and_an_op_with_no_kernel_runs_in_onnx_runtime(tmp_path):
    text = """
    g (float[1, 4, 2, 2] x) => (float[1, 4, 2, 2] y) <float s = {0.1}, int8 z = {3}> {
      q = QuantizeLinear(x, s, z)
      d = DequantizeLinear(q, s, z)
      y = LRN<size = 3>(d)
    }"""
    module, x = loaded(tmp_path, proto := model(text)), noise(1, 4, 2, 2)
    assert distance(module(x), under_runtime(proto, x=x)[0]) < 1e-6
    report = halfwatch.forecast(lambda: module(x), model=module)
    assert report.ok and "LRN has no kernel in halfwatch" in report.warnings[0]


def test_an_overflow_in_onnx_runtime_is_named_too(tmp_path):
    module = loaded(tmp_path, model("g (float16[2, 2] x) => (float16 y) { y = Det(x) }"))
    found = first(module, numpy.diag(BIG))
    assert (found.op, found.scope) == ("onnx::Det", "n_y")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("y = local.Mystery(x)", r"can run node 'n_y' \(local.Mystery\)"),
        ("y = com.microsoft.PackedAttention(x)", "PackedAttention"),
        ("h = Cast<to = 10>(x)\n y = Add(x, h)", r"node 'n_y' \(Add\) mixes fp32 and fp16"),
        ("y = Add(x, lost)", "gives the value 'lost'"),
        ("h = Neg(y)\n y = Add(x, h)", "not a valid ONNX model"),
    ],
)
def test_a_graph_that_cannot_run_is_refused_before_the_run(tmp_path, code, cause):
    with pytest.raises(halfwatch.Error, match=cause):
        loaded(tmp_path, model(f"g (float[2] x) => (float[2] y) {{ {code} }}"))


def test_a_node_that_throws_is_named(tmp_path):
    module = loaded(tmp_path, model("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=QUIET))
    with pytest.raises(halfwatch.Error, match=r"'n_y' \(Gather\) threw: index 7 is outside"):
        module(torch.tensor([7]))


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "input 'x' is missing"),
        ((), {"ids": QUIET}, "there is no input 'ids'"),
        ((QUIET, QUIET), {}, "2 inputs are too many"),
        ((QUIET,), {"x": QUIET}, "given twice"),
        ((QUIET.astype("f8"),), {}, "input 'x' is fp64[5, 8]"),
        ((QUIET.T,), {}, "input 'x' is fp32[8, 5]"),
        (("text",), {}, "is a str"),
    ],
)
def test_a_wrong_input_gets_a_list_of_what_the_graph_takes(tmp_path, args, kwargs, cause):
    with pytest.raises(halfwatch.Error) as refusal:
        loaded(tmp_path, norm())(*args, **kwargs)
    assert cause in str(refusal.value) and "the graph takes (x: fp32[N, 8])" in str(refusal.value)


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(norm(), path, save_as_external_data=True, location="weights.bin", size_threshold=99)
    proto = onnx.load(path, load_external_data=False)
    for entry in (entry for weight in proto.graph.initializer for entry in weight.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_is_read_and_so_is_that_of_a_download_cache(tmp_path):
    path, want = with_external_data(tmp_path / "blobs"), under_reference(norm(), x=QUIET)[0]
    (tmp_path / "snapshot").mkdir()
    for file in path.parent.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    for one in (path, tmp_path / "snapshot/model.onnx"):
        assert distance(halfwatch.load_onnx(one)(QUIET), want) < 1e-6


@pytest.mark.parametrize("location", ["../a/weights.bin", "{}/a/weights.bin", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    with_external_data(tmp_path / "a")
    path = with_external_data(tmp_path / "b", location.format(tmp_path))
    (tmp_path / "b/link").symlink_to(tmp_path / "a/weights.bin")
    with pytest.raises(halfwatch.Error, match="outside the model's folder"):
        halfwatch.load_onnx(path)


def test_a_damaged_file_is_refused_with_its_cause(tmp_path):
    path = with_external_data(tmp_path)
    whole, newer = path.read_bytes(), norm(opset=99).SerializeToString()
    for damage, cause in (
        (lambda: (tmp_path / "weights.bin").write_bytes(b"0" * 300), "is too short"),
        (lambda: (tmp_path / "weights.bin").unlink(), "weights.bin, which is not beside it"),
        (lambda: path.write_bytes(whole[:200]), "truncated"),
        (lambda: path.write_bytes(b""), "not an ONNX model"),
        (lambda: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: path.write_bytes(newer), "opset 99"),
        (path.unlink, "No such file"),
    ):
        damage()
        with pytest.raises(halfwatch.Error, match=cause):
            halfwatch.load_onnx(path)


def test_a_weight_past_two_gigabytes_is_not_read_whole(tmp_path):
    rows, proto = 2**28, model("g (int64[1] i) => (float[1, 4] y) { y = Gather(w, i) }")
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[rows, 4], data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    with (tmp_path / "w.bin").open("wb") as file:  # all but its end is a hole
        file.seek(16 * (rows - 1))
        file.write(numpy.arange(4, dtype="f4").tobytes())
    (tmp_path / "big.onnx").write_bytes(proto.SerializeToString())
    assert halfwatch.load_onnx(tmp_path / "big.onnx")(torch.tensor([-1])).tolist() == [[0, 1, 2, 3]]


def test_a_sparse_weight_and_an_input_with_a_default_are_read(tmp_path):
    text = "g (float[3] x, float[3] b) => (float[3] y) { h = Mul(x, w)\n y = Add(h, b) }"
    proto = model(text, b=numpy.ones(3, "f4"))
    values = onnx.numpy_helper.from_array(numpy.array([5], "f4"), "w")
    places = onnx.numpy_helper.from_array(numpy.array([1]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [3]))
    module = loaded(tmp_path, proto)
    assert module(torch.ones(3)).tolist() == [1, 6, 1]
    assert module(torch.ones(3), b=torch.zeros(3)).tolist() == [0, 5, 0]
