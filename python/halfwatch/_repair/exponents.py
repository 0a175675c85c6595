"""How each op carries an exponent, for exported programs and ONNX alike.

A value with the exponent e is stored times 2^-e. A rule gives the exponents of an op's arguments
in order and, after the arrow, of its results. Any whole numbers may be put for its letters.

    _            not a float, or one that the op does not read
    A?           may be absent, as a bias may
    A!           may be absent, as a factor of one may, and then A is 0
    A*           this and all that follow
    A~           an epsilon that the op adds to a variance
    epsilon=A~   an attribute
    | A          of the op's inner values, if that is not the exponent of its first result
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

# The names are ATen's, with an overload where it matters, and ONNX's. A view needs no rule.
RULES = {
    "A -> A*": """
        store _to_copy to type_as clone detach lift_fresh_copy dropout native_dropout _unsafe_view
        squeeze unsqueeze transpose t
        view_copy permute_copy transpose_copy t_copy expand_copy slice_copy select_copy alias_copy
        squeeze_copy unsqueeze_copy split_copy split_with_sizes_copy unbind_copy
        cat concat concatenate stack hstack vstack repeat repeat_interleave tile flip roll tril triu
        index index_select gather take_along_dim masked_select embedding diag_embed im2col col2im
        pixel_shuffle pixel_unshuffle channel_shuffle scalar_tensor
        reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
        neg abs relu leaky_relu sum mean cumsum amax amin aminmax max min median topk sort
        max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices
        avg_pool1d avg_pool2d avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
        upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
        Cast CastLike Concat Tile Slice Gather GatherElements GatherND Trilu Neg Abs Relu LeakyRelu
        TopK CumSum ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 MaxPool AveragePool
        GlobalMaxPool GlobalAveragePool com.microsoft.RelativePositionBias""",
    "A 0?* -> A": "prelu grid_sampler grid_sampler_2d PRelu GridSample Resize Upsample",
    "_ -> A": "zeros zeros_like new_zeros empty empty_like new_empty",
    "_ A -> A": "full full_like fill copy ConstantOfShape",
    "_ _ A -> A": "new_full",
    "A -> 0": "sign Sign",
    "A ->": """
        sym_size sym_numel sym_stride sym_storage_offset argmax argmin argsort nonzero
        isnan isinf isfinite ArgMax ArgMin NonZero IsNaN IsInf""",
    "A A ->": "eq ne lt le gt ge Equal Less LessOrEqual Greater GreaterOrEqual",
    "A A -> A": """
        add sub rsub maximum minimum max.other min.other clamp_min clamp_max slice_scatter
        select_scatter Add Sub""",
    "A* -> A": "Sum Mean Max Min com.microsoft.BiasAdd",
    "A A? A? -> A": "clamp clip hardtanh threshold Clip",
    "A A 0 -> A": "lerp",
    "_ A A -> A": "where Where",
    "A _ A? -> A": """
        masked_fill masked_scatter index_put constant_pad_nd Pad Scatter ScatterElements
        ScatterND""",
    "A _ _ A? -> A": "pad scatter scatter_add index_add index_copy index_fill",
    "A B -> A+B": "mul multiply matmul mm bmm mv dot outer Mul MatMul com.microsoft.FusedMatMul",
    "A B -> A-B": "div divide true_divide Div",
    "A B A+B? -> A+B": """
        linear conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d
        conv_transpose3d Gemm Conv ConvTranspose com.microsoft.NhwcConv""",
    "A+B A B -> A+B": "addmm addmv baddbmm addcmul",
    "A-B A B -> A-B": "addcdiv",
    "A -> 2A": "square var ReduceSumSquare",
    "2A -> A": "sqrt Sqrt",
    "2A -> -A": "rsqrt",
    "A -> -A": "reciprocal Reciprocal",
    "A -> A | 2A": "std norm linalg_norm linalg_vector_norm ReduceL2",
    "A -> 0 | 2A": "LpNormalization",
    "A _ B! B? 2A~ -> B | 2A": "layer_norm native_layer_norm group_norm",
    "A _ B! 2A~ -> B | 2A": "rms_norm _fused_rms_norm",
    "A B! B? _ _ _ _ 2A~ -> B | 2A": "native_group_norm",
    "A B! B? A? 2A? _ _ 2A~ -> B | 2A": "batch_norm native_batch_norm instance_norm",
    "A B! B? A 2A _ 2A~ -> B | 2A": "_native_batch_norm_legit_no_training",
    "A B B? A? 2A? epsilon=2A~ -> B | 2A": """
        LayerNormalization RMSNormalization SimplifiedLayerNormalization GroupNormalization
        InstanceNormalization BatchNormalization""",
    "A A B B? A? epsilon=2A~ -> B _ _ A | 2A": "com.microsoft.SkipLayerNormalization",
    "A A B A? epsilon=2A~ -> B _ _ A | 2A": "com.microsoft.SkipSimplifiedLayerNormalization",
    "_ _ A A A? B B epsilon=2A~ -> B _ A | 2A": "com.microsoft.EmbedLayerNormalization",
    "A 0 0 A? A? epsilon=2A~ -> 0 A | 2A": "com.microsoft.GroupNorm com.microsoft.SkipGroupNorm",
    # The scores go into a softmax, so they are unscaled.
    "A -A B 0? -> B | 0": "scaled_dot_product_attention",
    "A -A B 0? -A? B? -> B -A B | 0": "Attention",
    "A -A B _ _ 0? -A? B? -> B -A B | 0": "com.microsoft.MultiHeadAttention",
    "A -A B -A? B? _ _ 0? 0? _ 0? -> B -A B | 0": "com.microsoft.GroupQueryAttention",
    "A -A 0? _ 0? 0? -> 0 0": "com.microsoft.Attention",
    "A 0 0 -> A": "RotaryEmbedding",
    "A _ 0 0 -> A": "com.microsoft.RotaryEmbedding",
}
_RULE_OF = {op: rule for rule, ops in RULES.items() for op in ops.split()}
# With one of these options, an op does more than its rule says.
_SPOILERS = {
    *("rounding_mode", "reduce", "reduction", "extrapolation_value"),
    *("Clip.min", "Clip.max", "Pad.value"),
}
_POWERS = ("pow.Tensor_Scalar", "Pow")
_PRODUCTS = ("einsum", "Einsum")

Form = Mapping[str, int]  # a sum of letters, each with its factor


@dataclasses.dataclass
class Call:
    """A node, as a rule needs to know it. It has no op if it is an input or a weight."""

    op: str = ""
    results: list[int | None] = dataclasses.field(default_factory=list)  # values, where read
    given: set[int] = dataclasses.field(default_factory=set)  # the positions of its arguments
    numbers: dict[int, float] = dataclasses.field(default_factory=dict)  # those that may change
    attributes: dict[str, int] = dataclasses.field(default_factory=dict)  # places in `numbers`
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    count: int = 0  # of the elements in each mean that it takes, if that is fixed


@dataclasses.dataclass
class Forms:
    """The exponents in one call."""

    operands: list[Form]
    results: list[tuple[int, Form]]  # of values
    numbers: dict[int, Form] = dataclasses.field(default_factory=dict)
    zeros: list[Form] = dataclasses.field(default_factory=list)  # of what cannot be scaled
    inside: Form = dataclasses.field(default_factory=dict)
    epsilon: int | None = None  # its position


@functools.cache
def _form(text: str) -> Form:
    terms = re.findall(r"(-?)(\d*)([A-Z])", text)
    return {letter: int(sign + (factor or "1")) for sign, factor, letter in terms}


def _rule_of(call: Call) -> str | None:
    name = call.op.partition(".")[0]
    for option, setting in call.options.items():
        spoils = option in _SPOILERS or f"{name}.{option}" in _SPOILERS
        counts = name.endswith("norm") and option in ("ord", "p") and setting == 0
        if counts or (spoils and setting not in (0, "none")):
            return None
    if call.op in _POWERS:
        halves = 2 * call.options.get("exponent", 0)
        if halves not in range(-8, 9) or halves == 0:
            return None
        return f"2A -> {halves:.0f}A" if halves % 2 else f"A -> {halves / 2:.0f}A"
    return _RULE_OF.get(call.op) or _RULE_OF.get(name)


def _slots(words: list[str], count: int) -> dict[int, str]:
    if words and words[-1].endswith("*"):
        words = words + words[-1:] * (count - len(words))
    return {position: word for position, word in enumerate(words) if word != "_"}


def _product(operands: Sequence[tuple[int, int]], results: dict[int, int]) -> Forms:
    total = collections.Counter(f"V{value}" for _, value in operands)
    return Forms(
        [{f"V{value}": 1} for _, value in operands], [(x, total) for x in results.values()]
    )


def forms_of(
    call: Call, operands: Sequence[tuple[int, int]], results: dict[int, int]
) -> Forms | None:
    """None if no rule holds. Of the floats alone, `operands` has the position and the value of
    each that the op reads, and `results` the value of each that is read."""
    if call.op.partition(".")[0] in _PRODUCTS:
        return _product(operands, results)
    if (rule := _rule_of(call)) is None:
        return None
    before, after, inside = [*re.split(r"->|\|", rule), ""][:3]
    named = dict(word.split("=") for word in before.split() if "=" in word)
    slots = _slots([x for x in before.split() if "=" not in x], max(call.given, default=0) + 1)
    made = _slots(after.split(), len(call.results))
    read = {position for position, _ in operands}
    if not (read <= slots.keys() and results.keys() <= made.keys()):
        return None

    forms = Forms(
        [_form(slots[position]) for position, _ in operands],
        [(value, _form(made[index])) for index, value in results.items()],
        inside=_form(inside or made.get(0, "")),
    )
    if 0 in made and 0 not in results and call.results[0] is not None:  # it gives integers
        forms.zeros.append(_form(made[0]))
    for position, slot in list(slots.items()):
        if position in call.given:
            continue
        if "!" in slot:
            forms.zeros.append(_form(slot))
        elif "?" not in slot:
            return None
        del slots[position]
    slots.update({call.attributes[name]: slot for name, slot in named.items()})
    for position, slot in slots.items():
        if position in call.numbers:
            forms.numbers[position] = _form(slot)
            forms.epsilon = position if "~" in slot else forms.epsilon
        elif position not in read:
            forms.zeros.append(_form(slot))
    return forms
