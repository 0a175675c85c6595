"""Every transformers architecture that a shrunken default config can build, under halfwatch.run.

    python zoo.py [--only a,b] [--variants plain,eager,train,hot] [--out zoo.jsonl] [-v]

plain: default attention. eager: attn_implementation="eager". train: autocast and a backward pass.
hot (fp16 only): the first embedding or convolution is scaled until its output reaches about 2,000,
and a third of the Linear layers by 1,500, to provoke real faults; ZOO_SEED chooses that third.
On request: autocast and compare (see `extra`), forecast and hot-forecast (see `foreseen`), plan
(see `planned`), traced, exported and module (see `repaired`), and rescaled (see `rescaled`).

The batch has an unpadded, a right-padded and a left-padded row. The truth is an fp32 run of the
same rounded weights and inputs. A run agrees if it is finite where that is, and every output is
within 1% (fp16) or 5% (bf16) in L2. It disagrees with a new Inf or NaN, or an output over 25% off.
Between the two is "grey", and not scored. Each architecture runs in a forked child, so that a crash
is counted.
"""

import argparse
import collections
import copy
import gc
import inspect
import io
import json
import logging
import os
import resource
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto as A

import halfwatch
import scales_alone
import torchscript

SMALL = {}


def small(value, names):
    SMALL.update(dict.fromkeys(names.split(), value))


small(
    64,
    """
    hidden_size d_model n_embd embed_dim dim emb_dim embedding_size embedding_dim d_embed
    word_embed_proj_dim pooler_hidden_size projection_dim output_hidden_size encoder_hidden_size
    cross_attention_hidden_size true_hidden_size lru_width attention_hidden_size
    input_embedding_size output_embedding_size out_hidden_size entity_emb_size
    """,
)
small(
    128,
    """
    intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner dff
    hidden_dim ffn_hidden_size mlp_dim intermediate_size_mlp dense_intermediate_size
    feed_forward_size dim_ff mamba_d_ssm entity_vocab_size
    """,
)
small(
    32,
    """
    moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
    expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
    """,
)
small(
    4,
    """
    num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
    attention_heads num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads
    num_encoder_attention_heads num_decoder_attention_heads num_conv_pos_embedding_groups
    encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads
    decoder_num_key_value_heads
    """,
)
small(
    16,
    """
    head_dim d_kv d_head dim_head v_head_dim kv_channels linear_key_head_dim
    linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim
    num_conv_pos_embeddings mamba_chunk_size global_head_dim hidden_size_per_layer_input
    """,
)
small(
    8,
    """
    qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts
    moe_num_experts mamba_n_heads mamba_num_heads
    """,
)
small(2, "num_experts_per_tok moe_k moe_topk top_k_experts")
small(1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace")
LAYERS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
    "depth",
    "encoder_num_hidden_layers",
    "decoder_num_hidden_layers",
]
EXTRA = {
    "mamba2": dict(num_heads=8, head_dim=16, chunk_size=8),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "bamba": dict(attn_layer_indices=[1]),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "longformer": dict(attention_window=4),
    "led": dict(attention_window=4),
    "recurrent_gemma": dict(num_hidden_layers=3),
    "reformer": dict(
        axial_pos_embds_dim=[32, 32],
        axial_pos_shape=[4, 4],
        max_position_embeddings=16,
        is_decoder=True,
    ),
    "xmod": dict(default_language="en_XX"),
    "esm": dict(vocab_size=99, pad_token_id=1, mask_token_id=2),
}


def shrink(d):
    d = dict(d)
    n = next((d[k] for k in LAYERS if type(d.get(k)) is int), None)
    for k, v in list(d.items()):
        if isinstance(v, dict) and k.endswith(("config", "encoder", "decoder")):
            d[k] = shrink(v)
        elif type(v) is int:
            if k in SMALL:
                d[k] = min(v, SMALL[k])
            elif k in LAYERS:
                d[k] = min(v, 2)
            elif "vocab_size" in k:
                d[k] = min(v, 512)
            elif k.endswith(("token_id", "token_index")) and v >= 512:
                d[k] = 500 + v % 11
            elif k == "max_position_embeddings":
                d[k] = min(v, 512)
        elif isinstance(v, (list, tuple)) and v:
            if k == "conv_dim":
                d[k] = [16] * len(v)
            elif k == "depths":
                d[k] = [min(x, 2) for x in v] if type(v[0]) is int else v
            elif k == "eos_token_id":
                d[k] = 2
            elif n and n > 2 and len(v) == n:
                d[k] = [v[0], next((x for x in v if x != v[0]), v[0])]
    if "qk_rope_head_dim" in d:
        d.pop("head_dim", 0)
        d.pop("qk_head_dim", 0)
    return d


def build(name, cls, attn):
    full = transformers.CONFIG_MAPPING[name]().to_dict()
    last = None
    tries = [shrink(full)]
    if "pixel_values" in inspect.signature(cls.forward).parameters:
        tries.append(full)
    for d in tries:
        try:
            d.update(EXTRA.get(name, {}))
            cfg = transformers.CONFIG_MAPPING[name].from_dict(d)
            kw = {"attn_implementation": attn} if attn else {}
            with torch.device("meta"):
                n = sum(p.numel() for p in cls._from_config(copy.deepcopy(cfg), **kw).parameters())
            if n > 30e6:
                raise ValueError(f"too big: {n}")
            torch.manual_seed(0)
            m = cls._from_config(cfg, **kw).float().eval()
            for x in inputs(m):
                try:
                    call(m, x)
                    return m, x
                except Exception as e:
                    last = e
        except Exception as e:
            last = e
    raise last or ValueError("no inputs")


def inputs(m):
    c, sig, g = m.config, inspect.signature(m.forward).parameters, torch.Generator().manual_seed(1)

    def get(k, default):
        for s in (
            c,
            *(getattr(c, n, None) for n in ("vision_config", "encoder_config", "audio_config")),
        ):
            if getattr(s, k, None) is not None:
                return getattr(s, k)
        return default

    def mask(n, left=True):
        k = torch.ones(3, n, dtype=torch.long)
        k[1, n * 2 // 3 :] = 0
        if left:
            k[2, : n // 4] = 0
        return k

    def r(*shape):
        return torch.randn(*shape, generator=g)

    ids = torch.randint(4, 24, (3, 12), generator=g)
    pad = getattr(c, "pad_token_id", None)
    text = dict(
        input_ids=ids.masked_fill(mask(12) == 0, pad if type(pad) is int and pad >= 0 else 0),
        attention_mask=mask(12),
    )
    dec = dict(decoder_input_ids=ids[:, :5].clone())
    options = []
    s = get("image_size", 64)
    s = tuple(s) if isinstance(s, (list, tuple)) else (s, s) if type(s) is int else (64, 64)
    if "pixel_values" in sig:
        for hw in [(64, 64), s]:
            if hw[0] * hw[-1] > 300 * 300:
                continue
            p = dict(pixel_values=r(3, get("num_channels", 3), *hw))
            if "pixel_mask" in sig:
                k = torch.ones(3, *hw, dtype=torch.long)
                k[1, :, hw[1] // 2 :] = 0
                p["pixel_mask"] = k
            options += [{**p, **text}, p] if "input_ids" in sig else [p]
    if "input_values" in sig:
        options += [
            dict(input_values=r(3, 4000), attention_mask=mask(4000, False)),
            dict(input_values=r(3, 1, 4000)),
        ]
    if "input_features" in sig:
        f = get("num_mel_bins", get("feature_projection_input_dim", 80))
        options += [
            dict(input_features=r(3, 64, f), attention_mask=mask(64, False)),
            dict(input_features=r(3, f, 2 * min(get("max_source_positions", 32), 1500))),
        ]
    if "past_values" in sig:
        options += [dict(past_values=r(3, get("context_length", 32), get("num_input_channels", 1)))]
    if "input_ids" in sig:
        options += [text]
    for o in options:
        yield {k: v for k, v in {**o, **dec}.items() if k in sig}
        if "use_cache" in sig:
            yield {k: v for k, v in {**o, **dec, "use_cache": False}.items() if k in sig}


def flat(o):
    if isinstance(o, torch.Tensor):
        return [o] if o.is_floating_point() and o.numel() else []
    if isinstance(o, dict):
        o = list(o.values())
    return [t for v in o for t in flat(v)] if isinstance(o, (list, tuple)) else []


def call(m, x):
    torch.manual_seed(2)
    with torch.no_grad():
        return m(**{k: v.clone() if torch.is_tensor(v) else v for k, v in x.items()})


def cast(x, dt):
    return {
        k: v.to(dt) if torch.is_tensor(v) and v.is_floating_point() else v for k, v in x.items()
    }


def error(out, ref, mask=None):
    worst = 0.0
    for a, b in zip(flat(out), flat(ref), strict=False):
        if a.shape != b.shape:
            return 1.0
        a, b = a.double(), b.double()
        if mask is not None and a.shape[:2] == mask.shape:
            a, b = a[mask.bool()], b[mask.bool()]  # padding is not scored
        if b.isnan().any():
            return None  # broken in fp32 too
        keep = b.abs() < 1e30  # mask values
        a, b = a[keep], b[keep]
        if not a.isfinite().all():
            return float("inf")
        if b.norm() > 0:
            worst = max(worst, float((a - b).norm() / b.norm()))
    return worst


def heat(m, x):
    seen = []
    hooks = [
        s.register_forward_hook(
            lambda s, i, o: (
                seen.append((s, float(o.abs().max()))) if torch.is_tensor(o) and o.numel() else None
            )
        )
        for s in m.modules()
        if isinstance(s, (torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Linear))
    ]
    call(m, x)
    [h.remove() for h in hooks]
    first, top = seen[0]
    first.weight.data *= min(2000 / top, 3e4 / float(first.weight.abs().max()))
    lin = [s for s, _ in seen[1:] if isinstance(s, torch.nn.Linear)]
    for i in torch.randperm(
        len(lin), generator=torch.Generator().manual_seed(int(os.environ.get("ZOO_SEED", 3)))
    )[: max(2, len(lin) // 3)]:
        lin[i].weight.data *= 1500


def one(m, x, dt, verbose):
    h = copy.deepcopy(m).to(dt)
    xh = cast(x, dt)
    ref = call(copy.deepcopy(h).float(), cast(xh, torch.float32))
    h2 = copy.deepcopy(h)  # some models change themselves at their first call
    try:
        plain = call(h, xh)
    except Exception as e:
        try:
            with halfwatch.watch(h2) as w:
                call(h2, xh)
        except Exception as e2:
            f = w.report.first
            return dict(
                verdict="model throws" if str(e2) == str(e) else "CHANGED",
                why=f"{f.kind if f else 'no finding'}: {str(e)[:100]}",
            )
        return dict(verdict="CHANGED", why="throws only unwatched")
    try:
        out, rep = halfwatch.run(lambda: call(h2, xh), h2)
    except Exception as e:
        return dict(verdict="CRASH", why=repr(e)[:300])
    if verbose:
        print(rep, flush=True)
    err, f = error(plain, ref, x.get("attention_mask")), rep.first
    row = dict(
        err=err,
        ok=rep.ok,
        why=f"{f.kind} {f.op} @{f.scope}" if f else "",
        text="" if rep.ok else str(rep),
        warnings=list(map(str, rep.warnings)),
    )
    same = all(
        a.shape == b.shape
        and torch.equal(
            a.contiguous().view(-1).view(torch.uint8), b.contiguous().view(-1).view(torch.uint8)
        )
        for a, b in zip(flat(out), flat(plain), strict=False)
    )
    if not same:
        v = "CHANGED"
    elif err is None:
        v = "NaN in fp32 too"
    elif all(not t.any() for t in flat(ref)):
        v = "zero in fp32 too"
    elif f and any(t.isnan().any() for t in flat(plain)):
        v = "caught"
    elif err <= (0.01 if dt == torch.float16 else 0.05):
        v = "quiet" if rep.ok else "FALSE ALARM" if f else "UNOBSERVED"
    elif err > 0.25:
        v = "MISS" if rep.ok else "caught"
    else:
        v = "grey ok" if rep.ok else "grey flagged"
    if v == "MISS":  # would the slower `compare` have said so?
        f = halfwatch.compare(lambda: call(h2, xh), h2).first
        largest, zeros = flat(ref)[0].abs().max(), (flat(plain)[0] == 0).float().mean()
        said = f"{f.kind} {f.op} @{f.scope}" if f else "ok too"
        row["why"] = f"fp32 max {largest:.2g}, {zeros:.0%} zeros (compare: {said})"
    return dict(row, verdict=v)


def loses_a_gradient(m, out, ref):
    """Whether most of one parameter's is gone, which the others would hide. It must be large enough
    to be more than fp32's rounding."""
    sizes = [p.numel() for p in m.parameters() if p.grad is not None]
    return any(
        truth.abs().max() > 4 * torch.finfo(torch.half).tiny and got.norm() < truth.norm() / 4
        for got, truth in zip(out.split(sizes), ref.split(sizes), strict=True)
    )


def extra(m, x, variant, dt):
    """autocast: fp32 weights under autocast. train: the same with a backward pass at a loss scale
    of 1,024, scored on the gradients. compare: halfwatch.compare."""

    def step(m, on):
        if variant == "autocast":
            with torch.autocast("cpu", dtype=dt, enabled=on):
                return call(m, x)
        torch.manual_seed(2)
        m.zero_grad()
        with torch.autocast("cpu", dtype=dt, enabled=on):
            o = flat(m(**{k: v.clone() if torch.is_tensor(v) else v for k, v in x.items()}))[
                0
            ].float()
        k = x.get("attention_mask")
        if k is not None and o.shape[:2] == k.shape:
            o = o[k.bool()]
        (
            1024 * (o * torch.randn(o.shape, generator=torch.Generator().manual_seed(4))).mean()
        ).backward()
        return torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None])

    mask = x.get("attention_mask")
    if variant == "compare":
        h, xh = copy.deepcopy(m).to(dt), cast(x, dt)
        w, xw = copy.deepcopy(h).float(), cast(xh, torch.float32)
        err = error(call(h, xh), call(w, xw), mask)
        rep = halfwatch.compare(lambda: call(h, xh), h)
    else:
        ref = step(m, False)
        out, rep = halfwatch.run(lambda: step(m, True), m)
        err = error(out, ref, mask)
        # What is returned may be right as a whole, so such a finding is allowed and not required.
        if variant == "train" and rep.first and err is not None and loses_a_gradient(m, out, ref):
            err = max(err, 1.0)
    f = rep.first
    v = (
        "NaN in fp32 too"
        if err is None
        else ("quiet" if rep.ok else "FALSE ALARM" if f else "UNOBSERVED")
        if err <= (0.01 if dt == torch.float16 else 0.05)
        else ("MISS" if rep.ok else "caught")
        if err > 0.25
        else "grey ok"
        if rep.ok
        else "grey flagged"
    )
    return dict(
        verdict=v,
        err=err,
        ok=rep.ok,
        why=f"{f.kind} {f.op} @{f.scope}" if f else "",
        text="" if rep.ok else str(rep),
        warnings=list(map(str, rep.warnings)),
    )


def foreseen(m, x):
    """The forecast of the fp32 model, against a watch of the same after .half(). `alone` is the
    verdict of a forecast that is not given the model."""
    h, w, other = copy.deepcopy(m).half(), copy.deepcopy(m), copy.deepcopy(m)
    try:
        real = halfwatch.run(lambda: call(h, cast(x, torch.float16)), h)[1].ok
    except Exception:
        real = False

    def verdict(report):
        return "agrees" if report.ok == real else "FALSE OK" if report.ok else "NEEDLESS ALARM"

    report = halfwatch.forecast(lambda: call(w, x), model=w)
    same = all(map(torch.equal, flat(call(w, x)), flat([call(m, x), call(m, x)][1])))
    return dict(
        verdict=verdict(report) if same or error(call(m, x), call(m, x)) is None else "CHANGED",
        alone=verdict(halfwatch.forecast(lambda: call(other, x))),
        ok=report.ok,
        why=str(report).splitlines()[0],
    )


def planned(m, x):
    """For a heated model that range breaks and whose result fits: the plan, against fp32."""
    h, xh = copy.deepcopy(m).half(), cast(x, torch.float16)
    ref, mask = call(copy.deepcopy(h).float(), cast(xh, torch.float32)), x.get("attention_mask")
    out, rep = halfwatch.run(lambda: call(h, xh), h)
    err = error(out, ref, mask)
    if err is None or err <= 0.25 or not rep.first:
        return dict(verdict="not broken by range")
    too_large = any((t.abs() > 65504).logical_and(t.abs() < 1e30).any() for t in flat(ref))
    if too_large or error([t.half() for t in flat(ref)], ref, mask) > 0.02:
        return dict(verdict="result does not fit")
    plan = halfwatch.find_plan(lambda: call(h, xh), h)
    row = dict(ok=plan.verified, why=plan.reason, passes=plan.passes, entries=len(plan))
    if not plan.verified:
        return dict(row, verdict="NO PLAN")
    with halfwatch.apply(plan, h):
        out = call(h, xh)
    err = error(out, ref, mask)
    return dict(row, err=err, verdict="verified" if err <= 0.02 else "FALSE PLAN")


class Flat(torch.nn.Module):
    """Takes and returns tensors alone, as tracing needs."""

    def __init__(self, m, x):
        super().__init__()
        self.m, self.x, self.names = m, x, [k for k, v in x.items() if torch.is_tensor(v)]

    def forward(self, *args):
        return tuple(flat(self.m(**{**self.x, **dict(zip(self.names, args, strict=True))})))


def written(model, args, variant):
    """The repair as it is shipped and loaded again, and its plan."""
    if variant == "module":
        _, plan = halfwatch.repair(model, [args])
        names = {}
        exec(plan.to_python(), names)
        return names["patch"](copy.deepcopy(model)), plan
    fixed, plan = halfwatch.repair(model, [args])
    file = io.BytesIO()
    (torchscript if variant == "traced" else torch.export).save(fixed, file)
    file.seek(0)
    return torchscript.load(file) if variant == "traced" else torch.export.load(file).module(), plan


def refusal(e):
    refused = isinstance(e, halfwatch.Error) and "no repair" in str(e)
    fair = refused and ("does not fit" in str(e) or "returns NaN" in str(e))
    verdict = "refused" if fair else "NO REPAIR" if refused else "CRASH"
    return dict(verdict=verdict, why=repr(e)[:400])


def repaired(m, x, variant):
    """For a heated model, traced, exported or as it is: what repair writes, against fp32."""
    model = Flat(copy.deepcopy(m).requires_grad_(False), x).eval()
    args, narrow = (tuple(given[k] for k in model.names) for given in (x, cast(x, torch.float16)))
    ref = model(*args)
    if variant == "traced":
        model = torchscript.trace(model, args, check_trace=False)
        torchscript.save(model, io.BytesIO())  # some hold Python code
    elif variant == "exported":
        model = torch.export.export(model, args)
        torch.export.save(model, io.BytesIO())
    try:
        loaded, plan = written(model, args, variant)
        err = error(loaded(*narrow), ref)
    except Exception as e:
        return refusal(e)
    row = dict(ok=True, err=err, why="", passes=plan.passes, weights=plan.narrow_weights)
    return dict(row, verdict="repaired" if err <= 0.02 else "FALSE REPAIR")


def rescaled(m, x):
    """For a heated model that fp16 breaks: its export rescaled, and with its scales alone."""
    ref = call(copy.deepcopy(m), x)
    try:
        err = error(call(copy.deepcopy(m).half(), cast(x, torch.float16)), ref)
    except Exception:
        err = 1
    if err is None or err <= 0.25:
        return dict(verdict="not broken")
    model = Flat(copy.deepcopy(m).requires_grad_(False), x).eval()
    args, narrow = (tuple(given[k] for k in model.names) for given in (x, cast(x, torch.float16)))
    program = torch.export.export(model, args)
    ref = copy.deepcopy(program).module()(*args)
    try:
        plan, fixed, alone = scales_alone.rescaled(program, [args])
        err, moved = error(fixed.module()(*narrow), ref), error(alone.module()(*args), ref)
    except Exception as e:
        return refusal(e)
    why = "; ".join(advice.why for advice in plan.advice)[:600]
    row = dict(ok=True, err=err, why=why, passes=plan.passes, weights=plan.narrow_weights)
    row.update(moved=moved, multiplications=len(plan.rescaling.multiplications))
    if moved > 1e-5 or err > 0.02:
        return dict(row, verdict="FALSE REPAIR" if err > 0.02 else "CHANGED")
    return dict(row, verdict="all fp16" if scales_alone.only_positions(plan) else "partly fp32")


EXTRA_VARIANTS = dict(
    autocast=[torch.float16],
    train=[torch.float16, torch.bfloat16],
    compare=[torch.bfloat16],
)
HEATED = ("hot", "hot-forecast", "plan", "traced", "exported", "module", "rescaled")


def child(name, cls_name, args, emit):
    cls = getattr(transformers, cls_name)
    m, heated = None, False
    for variant in args.variants.split(","):
        try:
            if variant == "eager" and m is not None and m.config._attn_implementation == "eager":
                continue
            if variant in ("plain", "eager") or m is None:
                m, x = build(name, cls, "eager" if variant == "eager" else None)
                heated = False
            if variant in HEATED and not heated:
                heat(m, x)
                heated = True
        except Exception as e:
            emit(dict(variant=variant, verdict="not built", why=repr(e)[:150]))
            if m is None:
                return
            continue
        for dt in EXTRA_VARIANTS.get(
            variant,
            [torch.float16]
            if variant in (*HEATED, "forecast")
            else [torch.float16, torch.bfloat16],
        ):
            try:
                if variant in EXTRA_VARIANTS:
                    row = extra(m, x, variant, dt)
                elif variant.endswith("forecast"):
                    row = foreseen(m, x)
                elif variant in ("traced", "exported", "module"):
                    row = repaired(m, x, variant)
                elif variant == "rescaled":
                    row = rescaled(m, x)
                else:
                    row = planned(m, x) if variant == "plan" else one(m, x, dt, args.v)
            except Exception as e:
                row = dict(verdict="not built", why=repr(e)[:150])
            emit(dict(row, variant=variant, dtype=str(dt)[6:]))


def architectures():
    todo = {}
    for table in (
        A.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        A.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        A.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        A.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        A.MODEL_FOR_CTC_MAPPING_NAMES,
        A.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
        A.MODEL_MAPPING_NAMES,
    ):
        for k, v in table.items():
            todo.setdefault(k, v if isinstance(v, str) else v[0])
    return todo


def summary(rows):
    for r in rows:
        if r["verdict"].isupper():
            run = f"{r['name']:28}{r.get('variant', ''):6}{r.get('dtype', ''):9}"
            print(f"{r['verdict']:12}{run} err={r.get('err') or 0:.3g} {r['why']}")
    print(
        len({r["name"] for r in rows if "ok" in r}),
        "architectures ran, of",
        len({r["name"] for r in rows}),
        "tried",
    )
    if alone := collections.Counter(r["alone"] for r in rows if "alone" in r):
        print("forecasts without the model", dict(alone))
    for key in sorted({(r.get("variant", ""), r.get("dtype", "")) for r in rows}):
        print(
            *key,
            dict(
                collections.Counter(
                    r["verdict"] for r in rows if (r.get("variant", ""), r.get("dtype", "")) == key
                )
            ),
        )


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.filterwarnings("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    p = argparse.ArgumentParser()
    p.add_argument("--only")
    p.add_argument("--variants", default="plain,eager,train,hot")
    p.add_argument("--out", default=os.path.join(tempfile.gettempdir(), "zoo.jsonl"))
    p.add_argument("-v", action="store_true")
    p.add_argument("--resume", action="store_true")
    p.add_argument("--seconds", type=float, default=1e9)
    p.add_argument("--each", type=int, default=120)
    args = p.parse_args()
    out = Path(args.out)
    if not args.resume:
        out.write_text("")
    done = {json.loads(line)["name"] for line in out.read_text().splitlines()}
    start = time.time()
    with torch.device("meta"):
        transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1))  # lazy imports, once
    gc.freeze()
    for name, cls_name in architectures().items():
        if (
            name in done
            or (args.only and name not in args.only.split(","))
            or time.time() - start > args.seconds
        ):
            continue

        def emit(row, name=name, cls_name=cls_name):
            with open(args.out, "a") as f:
                print(json.dumps(dict(row, name=name, cls=cls_name)), file=f)

        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            signal.alarm(args.each)
            resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
            try:
                child(name, cls_name, args, emit)
            except Exception as e:
                emit(dict(verdict="not built", why=repr(e)[:150]))
            sys.stdout.flush()
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        if status:
            emit(
                dict(
                    verdict="timed out" if status == signal.SIGALRM else "CRASH",
                    why=f"wait status {status}",
                )
            )
    summary([json.loads(line) for line in out.read_text().splitlines()])


if __name__ == "__main__":
    main()
