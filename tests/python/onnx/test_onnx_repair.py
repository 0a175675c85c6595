"""Repairs of ONNX graphs, held against onnx.reference."""

import numpy
import pytest
import torch

import halfwatch
import node_cases
import onnx
from onnx_graphs import (
    LOUD,
    OTHER,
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


def repaired(folder, proto, *calls, dtype=torch.float16, **options):
    fixed, plan = halfwatch.repair(loaded(folder, proto), list(calls), dtype, **options)
    fixed.save(folder / "fixed.onnx")
    onnx.checker.check_model(folder / "fixed.onnx", full_check=True)
    return onnx.load(folder / "fixed.onnx"), plan


def dtypes(proto):
    return {weight.name: weight.data_type for weight in proto.graph.initializer}


def test_a_repair_edits_the_users_own_graph(tmp_path):
    proto = norm()
    proto.doc_string, proto.producer_name = "about", "maker"
    proto.metadata_props.add(key="licence", value="ours")
    proto.graph.node[1].metadata_props.add(key="note", value="kept")
    fixed, plan = repaired(tmp_path, proto, (LOUD,), {"x": QUIET})
    want = under_reference(proto, x=OTHER)[0]
    assert distance(under_reference(fixed, x=OTHER)[0], want) < 0.002
    assert distance(under_runtime(fixed, x=OTHER)[0], want) < 0.002
    for field in ("doc_string", "producer_name", "metadata_props", "opset_import"):
        assert getattr(fixed, field) == getattr(proto, field)
    assert (fixed.graph.input, fixed.graph.output) == (proto.graph.input, proto.graph.output)
    own = [node for node in fixed.graph.node if node.op_type != "Cast"]
    assert [(n.name, n.metadata_props) for n in own] == [
        (n.name, n.metadata_props) for n in proto.graph.node
    ]
    assert dtypes(fixed)["w"] == dtypes(fixed)["v"] == onnx.TensorProto.FLOAT16
    assert plan.block_list == ["n_squares", "n_mean", "n_guarded", "n_root"]
    assert halfwatch.Plan.from_json(plan.to_json()).block_list == plan.block_list
    assert '  block list: ["n_squares","n_mean","n_guarded","n_root"]\n' in str(plan)


def test_both_block_lists_mend_what_the_converter_breaks(tmp_path):
    module, want = loaded(tmp_path, proto := norm()), under_reference(norm(), x=OTHER)[0]
    from_repair = halfwatch.repair(module, [(LOUD,)])[1].block_list
    report = halfwatch.forecast(lambda: module(LOUD), model=module)
    for names in (from_repair, halfwatch.node_block_list(report, proto)):
        assert "n_y" not in names
        got = under_reference(converted(proto, node_block_list=names), x=OTHER)[0]
        assert distance(got, want) < 0.002
    assert not distance(under_reference(converted(proto), x=OTHER)[0], want) < 0.5
    with pytest.raises(halfwatch.Error, match="another ONNX model"):
        halfwatch.node_block_list(report, norm(named=False))


@pytest.mark.parametrize("keeps_edges", [False, True])
def test_a_file_that_is_already_in_fp16_is_repaired(tmp_path, keeps_edges):
    proto, dtype = converted(norm(), keep_io_types=keeps_edges), "f4" if keeps_edges else "f2"
    fixed, _ = repaired(tmp_path, proto, (LOUD.astype(dtype),))
    assert (fixed.graph.input, fixed.graph.output) == (proto.graph.input, proto.graph.output)
    got = under_reference(fixed, x=OTHER.astype(dtype))[0]
    assert distance(got, under_reference(norm(), x=OTHER)[0]) < 0.002


def test_a_weight_that_a_converter_clipped_is_refused_and_one_in_fp32_is_kept(tmp_path):
    proto = model("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=numpy.array([1, 1e6], "f4"))
    x = numpy.array([1, 1e-3], "f4")
    with pytest.raises(halfwatch.Error, match="'w' did not survive"):
        repaired(tmp_path, converted(proto), (x,))
    assert dtypes(repaired(tmp_path, proto, (x,))[0])["w"] == onnx.TensorProto.FLOAT


MASKS = {
    "product": "hidden = Sub(one, keep)\n bias = Mul(hidden, lowest)\n masked = Add(s, bias)",
    "choice": "seen = Cast<to = 9>(keep)\n masked = Where(seen, s, lowest)",
    "filled": """size = Shape(s)
        all = ConstantOfShape<value = float[1] {-3e38}>(size)
        seen = Cast<to = 9>(keep)
        masked = Where(seen, s, all)""",
    "weight": "masked = Add(s, table)",
}


@pytest.mark.parametrize("code", MASKS.values(), ids=MASKS)
def test_a_mask_is_narrowed_to_a_value_that_leaves_room(tmp_path, code):
    text = f"""
    g (float[2, 8] x, float[2, 8] keep) => (float[2, 8] y) <float one = {{1}}, float lowest = {{-3e38}}> {{
      s = MatMul(x, w)
      {code}
      p = Softmax(masked)
      y = MatMul(p, w)
    }}"""  # noqa: E501
    keep = (noise(2, 8) > 0).astype("f4")
    proto = model(text, w=noise(8, 8), table=(1 - keep) * numpy.float32(-3e38))
    fixed, plan = repaired(tmp_path, proto, (QUIET[:2], keep))
    feeds = dict(x=QUIET[2:4], keep=1 - keep)
    assert distance(under_reference(fixed, **feeds)[0], under_reference(proto, **feeds)[0]) < 0.01
    assert set(plan.block_list) <= {"n_seen"}


def test_a_mask_that_is_an_input_is_clamped_before_its_cast(tmp_path):
    text = """
    g (float[2, 8] x, float[2, 8] bias) => (float[2, 8] y) {
      s = MatMul(x, w)
      masked = Add(s, bias)
      p = Softmax(masked)
      y = MatMul(p, w)
    }"""
    bias = (noise(2, 8) > 0) * numpy.float32(-3e38)
    fixed, plan = repaired(tmp_path, model(text, w=noise(8, 8)), (QUIET[:2], bias))
    assert plan.block_list == []
    assert numpy.isfinite(under_reference(fixed, x=QUIET[:2], bias=bias * 0 - 3e38)[0]).all()


CONTROL = """
g (float[N, 8] x, bool loud) => (float[N, 8] y) <int64 twice = {2}> {
  y = Loop(twice, "", x) <body = b (int64 i, bool go, float[N, 8] s) => (bool on, float[N, 8] t) {
    on = Identity(go)
    h = MatMul(s, w)
    t = If(loud) <
      then_branch = a () => (float[N, 8] r) {
        squares = Mul(h, h)
        r = Sqrt(squares)
      },
      else_branch = c () => (float[N, 8] e) { e = MatMul(h, w) }>
  }>
}"""


def test_subgraphs_are_repaired_and_a_branch_that_no_input_took_stays_wide(tmp_path):
    proto = model(CONTROL, w=noise(8, 8))
    fixed, plan = repaired(tmp_path, proto, (LOUD, True))
    assert plan.block_list == ["n_squares", "n_r", "n_e"] and "n_e" in plan.warnings[0]
    assert dtypes(fixed)["w"] == onnx.TensorProto.FLOAT16
    for loud in (True, False):
        feeds = dict(x=OTHER, loud=numpy.array(loud))
        assert distance(under_runtime(fixed, **feeds)[0], under_runtime(proto, **feeds)[0]) < 0.002


def test_what_a_size_is_rounded_from_stays_wide(tmp_path):
    text = """
    g (float[5, 8] x) => (float[M] y) <float zero = {0}, float one = {1}> {
      h = MatMul(x, w)
      a = Abs(h)
      durations = Ceil(a)
      total = ReduceSum<keepdims = 0>(durations)
      frames = Range(zero, total, one)
      z = MatMul(x, v)
      loudest = ReduceMax<keepdims = 0>(z)
      y = Mul(frames, loudest)
    }"""
    fixed, plan = repaired(tmp_path, model(text, w=noise(8, 8), v=noise(8, 8, seed=1)), (QUIET,))
    assert (dtypes(fixed)["w"], dtypes(fixed)["v"]) == (1, onnx.TensorProto.FLOAT16)
    assert "a size is rounded from it" in str(plan)


def test_a_sum_over_a_free_axis_stays_wide(tmp_path):
    text = (
        "g (float[N, 8] x) => (float[1, 1] y) { h = MatMul(x, w)\n a = Abs(h)\n y = ReduceSum(a) }"
    )
    fixed, _ = repaired(tmp_path, proto := model(text, w=noise(8, 8)), (QUIET,))
    x = noise(50_000, 8)
    assert distance(under_reference(fixed, x=x)[0], under_reference(proto, x=x)[0]) < 0.002


def test_a_fused_norm_stays_wide_for_what_is_inside_it(tmp_path):
    text = """
    g (float[N, 8] x) => (float[N, 8] y) {
      h = MatMul(x, w)
      unit = com.microsoft.SkipSimplifiedLayerNormalization(h, h, gain)
      y = MatMul(unit, w)
    }"""
    module = loaded(tmp_path, model(text, w=noise(8, 8), gain=noise(8)))
    found = halfwatch.forecast(lambda: module(LOUD), model=module).first
    assert (found.op, found.scope) == ("onnx::SkipSimplifiedLayerNormalization", "n_unit")
    assert "keep node 'n_unit' in fp32" in str(found) and " -> " not in str(found)
    fixed, plan = halfwatch.repair(module, [(LOUD,)])
    assert plan.block_list == ["n_unit"] and distance(fixed(OTHER), module(OTHER)) < 0.002


def test_noise_is_the_same_in_each_pass_and_the_generator_is_left_alone(tmp_path):
    text = "g (float[5, 8] x) => (float[5, 8] y) { n = RandomNormalLike(x)\n y = MatMul(n, w) }"
    state = torch.get_rng_state()
    assert repaired(tmp_path, model(text, w=noise(8, 8)), (QUIET,))[1].narrow_weights == 1
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("opset", [11, 13, 22])
def test_a_repair_in_bf16_is_valid_in_any_opset(tmp_path, opset):
    text = "g (float[1, 2, 9] x) => (float[1, 2, 8] y) { h = Conv(x, taps)\n y = MatMul(h, w) }"
    proto = model(text, opset, taps=noise(2, 2, 2), w=noise(8, 8))
    x = noise(1, 2, 9)
    fixed, plan = repaired(tmp_path, proto, (x,), dtype=torch.bfloat16, tolerance=0.05)
    assert ("in opset 13, Conv has no bf16" in str(plan)) == (opset == 13)
    assert dtypes(fixed) == {"taps": 1 if opset == 13 else 16, "w": 16}


def test_nodes_without_names_are_repaired_but_get_no_block_list(tmp_path):
    fixed, plan = repaired(tmp_path, norm(named=False), (LOUD,))
    assert distance(under_reference(fixed, x=OTHER)[0], under_reference(norm(), x=OTHER)[0]) < 0.002
    assert plan.warnings == ["a block list needs names, and node 'Pow:squares' (Pow) has none"]
    assert plan.block_list is None and "with 4 nodes" in str(plan)
    module = loaded(tmp_path, norm(named=False))
    report = halfwatch.forecast(lambda: module(LOUD), model=module)
    with pytest.raises(halfwatch.Error, match="a block list needs names"):
        halfwatch.node_block_list(report, norm(named=False))


def test_a_block_list_has_the_caller_of_a_local_function(tmp_path):
    proto = model("""g (float[N, 8] x) => (float[N, 8] y) { y = local.Unit(x) }
      <domain: "local", opset_import: ["" : 21]>
      Unit (a) => (b) { p = Mul(a, a)\n m = ReduceMean(p)\n r = Sqrt(m)\n b = Div(a, r) }""")
    assert repaired(tmp_path, proto, (LOUD,))[1].block_list == ["n_y"]


def test_a_block_list_has_what_moves_values_only_on_the_way_to_a_wide_node(tmp_path):
    text = """g (float[N, 8] x) => (float[1, 8] y, float[N, 8] z) {
      a = Gather(x, row)\n y = MatMul(a, w)
      b = Identity(x)\n p = Mul(b, b)\n c = Identity(p)\n z = Sqrt(c) }"""
    plan = repaired(tmp_path, model(text, w=noise(8, 8), row=numpy.array([0])), (LOUD,))[1]
    assert plan.block_list == ["n_b", "n_p", "n_c", "n_z"]


def test_a_forecast_gives_the_headroom_of_a_harmless_overflow(tmp_path):
    text = """g (float[2] x) => (float[2] y, float[2] z) {
      p = Mul(x, x)\n y = Tanh(p)\n z = LayerNormalization(x, w) }"""
    module = loaded(tmp_path, model(text, w=noise(2)))
    report = halfwatch.forecast(lambda: module(torch.tensor([512.0, 1])), model=module)
    short = {site.scope: site.headroom for site in report.sites if site.headroom < 0}
    assert report.ok and short == {"n_p": pytest.approx(-2, abs=0.01)}


def test_a_repair_of_a_node_test_is_a_valid_file_or_a_refusal(tmp_path):
    """One of each op with an fp32 input."""
    cases = {
        tuple(node.op_type for node in case.model.graph.node[:2]): case
        for case in reversed(node_cases.cases())
        if any(x.type.tensor_type.elem_type == 1 for x in case.model.graph.input)
        and case.name != "test_mvn"  # which onnx 1.23's own checker refuses
    }
    refusals = {}
    for case in cases.values():
        inputs = tuple(map(node_cases.plain, case.data_sets[0][0]))
        try:
            repaired(tmp_path, case.model, inputs)
        except halfwatch.Error as refusal:
            refusals[case.name] = str(refusal)
    assert len(cases) > 150
    assert {name: why for name, why in refusals.items() if "itself returns NaN" not in why} == {}
