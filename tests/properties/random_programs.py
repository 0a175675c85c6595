"""Differential test of halfwatch on small random fp16 programs.

    python random_programs.py SEED COUNT [SHRUNK_PER_CLASS]

The oracle uses no halfwatch code. Each program runs from the same rounded inputs
  narrow    as written, in fp16
  true      in float64
  rounded   in float64, each fp16 result rounded to 11 bits with no limit on the exponent
  gradual   the same, with fp16's subnormal steps, but nothing flushed to zero or made Inf
broken:  true fits fp16 (peak 1e-3..65504), narrow is over 25% off in L2 or not finite, and both
         rounded and gradual are within 5%: so an overflow or a flush did it. A miss if the report
         is ok.
healthy: each row of narrow is within 1% of that row's true peak. A false alarm if there is a
         finding.
"""

import collections
import random
import re
import sys

import torch
import torch.nn.functional as F

import halfwatch
from modes import delayed, without_shortcuts

R, C = 4, 16
G = torch.Generator().manual_seed(0)
MASK = torch.rand(R, C, generator=G) < 0.3
MASK[:, 0] = False
IDX = torch.tensor([2, 0, 0, 3])
NAMES = {"torch": torch, "F": F, "MASK": MASK, "IDX": IDX, "inf": float("inf")}

# Each step is a list of single ops. a: the current value; b: another; w: a matrix; g: a vector;
# k: a factor; e: an epsilon; p, q, r, s: the step's own earlier results.
STEPS = [
    (3, ["{a}.add({b})"]),
    (2, ["{a}.sub({b})"]),
    (4, ["{a}.mul({b})"]),
    (1, ["{a}.div({b})"]),
    (3, ["{a}.mul({k})"]),
    (3, ["{a}.div({k})"]),
    (1, ["{a}.add({k})"]),
    (1, ["{a}.neg()"]),
    (2, ["{a}.pow(2)"]),
    (1, ["{a}.abs()"]),
    (1, ["{a}.exp()"]),
    (1, ["{a}.tanh()"]),
    (1, ["{a}.sigmoid()"]),
    (2, ["{a}.relu()"]),
    (1, ["F.gelu({a})"]),
    (1, ["F.silu({a})"]),
    (1, ["F.softplus({a})"]),
    (1, ["{a}.abs()", "{p}.sqrt()"]),
    (1, ["{a}.abs()", "{p}.log1p()"]),
    (1, ["{a}.abs()", "{p}.add({e})", "{q}.log()"]),
    (5, ["F.linear({A}, {w})"]),
    (1, ["F.linear({A}, {w}, {g})"]),
    (1, ["{A}.matmul({B}.T)", "{p}.div(4)", "{q}.softmax(-1)", "{r}.matmul({B})"]),
    (1, ["F.scaled_dot_product_attention({A}[None], {B}[None], {B}[None])[0]"]),
    (1, ["{A}.sum(-1, keepdim=True)"]),
    (1, ["{A}.mean(-1, keepdim=True)"]),
    (1, ["{A}.amax(-1, keepdim=True)"]),
    (1, ["{A}.var(-1, keepdim=True)"]),
    (1, ["{A}.norm(dim=-1, keepdim=True)"]),
    (1, ["{A}.logsumexp(-1, keepdim=True)"]),
    (1, ["{A}.cumsum(-1)"]),
    (2, ["F.layer_norm({A}, (16,))"]),
    (1, ["F.rms_norm({A}, (16,), eps=1e-6)"]),
    (1, ["{A}.norm(dim=-1, keepdim=True)", "{p}.clamp_min({e})", "{A}.div({q})"]),
    (
        1,
        ["{A}.pow(2)", "{p}.mean(-1, keepdim=True)", "{q}.add({e})", "{r}.rsqrt()", "{A}.mul({s})"],
    ),
    (1, ["{A}.abs()", "{p}.amax(-1, keepdim=True)", "{A}.div({q})"]),
    (2, ["{A}.softmax(-1)"]),
    (1, ["{A}.log_softmax(-1)"]),
    (1, ["{A}.masked_fill(MASK, -inf)", "{p}.softmax(-1)"]),
    (1, ["{A}.add(MASK.to(H) * -65504)", "{p}.softmax(-1)"]),
    (1, ["{A}.masked_fill(MASK, 0)"]),
    (1, ["{A}.mul(MASK)"]),
    (1, ["{A}.where(MASK, {b})"]),
    (1, ["{a}.where({a} > 0, {b})"]),
    (1, ["{a}.clamp(-{c}, {c})"]),
    (1, ["{a}.clamp(min=0)"]),
    (1, ["{a}.maximum({b})"]),
    (1, ["torch.cat([{A}, {B}], -1)[:, 8:24]"]),
    (1, ["{A}[IDX]"]),
    (1, ["{A}[:, :1]"]),
    (1, ["{A}.clone()", "put({p}, {B})"]),
    (1, ["{a}.to(W)", "{p}.mul({k})", "{q}.to(H)"]),
    (1, ["{A}.to(W)", "{p}.softmax(-1)", "{q}.to(H)"]),
]
HAVE_IN_PLACE = [
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "pow",
    "abs",
    "exp",
    "tanh",
    "sigmoid",
    "relu",
    "sqrt",
    "log1p",
    "log",
    "rsqrt",
    "clamp",
    "clamp_min",
    "masked_fill",
    "cumsum",
]


def put(a, b):
    a[:, :4] = b[:, :4]
    return a


def make_input(seed, shape, scale, rows):
    g = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=g) * scale
    if rows:
        x[1:] /= scale  # only the first row is unusual
    return x.clamp(-60000, 60000).half()


def uses(expr):
    return re.findall(r"\b[xv]\d+\b", expr)


def live(lines):
    needed, kept = {lines[-1][0]}, []
    for name, expr in reversed(lines):
        if name in needed:
            kept.append((name, expr))
            needed.update(uses(expr))
    return kept[::-1]


def generate(rng):
    inputs, lines, shapes = {}, [], {}
    calm = rng.random() < 0.2

    def new_input(shape, usual=1.0):
        name = f"x{len(inputs)}"
        odd = not calm and rng.random() < (0.6 if not inputs else 0.35)
        scale = rng.choice([1e-4, 1e-3, 1e-2, 10, 100, 300, 3000, 20000]) if odd else usual
        rows = odd and shape == (R, C) and rng.random() < 0.25
        inputs[name] = (rng.randrange(1000), shape, scale, rows)
        if shape == (R, C):
            shapes[name] = shape
        return name

    def other(full):
        pool = [n for n, shape in shapes.items() if n != current and (not full or shape == (R, C))]
        return rng.choice(pool) if pool and rng.random() < 0.5 else new_input((R, C))

    current, size = new_input((R, C)), rng.randint(3, 12)
    while len(lines) < size:
        step = rng.choices([s for _, s in STEPS], [w for w, _ in STEPS])[0]
        text = " ".join(step)
        if len(lines) + len(step) > 12 or ("{A}" in text and shapes[current] != (R, C)):
            continue
        fill = {
            "a": current,
            "A": current,
            "k": rng.choice([0.001, 0.125, 2, 8, 100, 1000]),
            "e": rng.choice([1e-12, 1e-8, 1e-6, 1e-5]),
            "c": rng.choice([1, 6, 100]),
        }
        for key, make in (
            ("b", lambda: other(False)),
            ("B", lambda: other(True)),
            ("w", lambda: new_input((C, C), 0.25)),
            ("g", lambda: new_input((C,))),
        ):
            if f"{{{key}}}" in text:
                fill[key] = make()
        for key, op in zip("pqrst", step, strict=False):
            current = fill[key] = f"v{len(lines)}"
            lines.append((current, op.format(**fill)))
        shapes[current] = tuple(trace((inputs, lines), "true")[current].shape)
    return inputs, live(lines)


def scope_of(inputs, wide):
    H, W = (torch.double, torch.double) if wide else (torch.half, torch.float)
    return (
        NAMES | {"put": put, "H": H, "W": W} | {n: make_input(*s).to(H) for n, s in inputs.items()}
    )


def round11(x, gradual):
    m, e = torch.frexp(x)
    out = torch.ldexp(torch.round(m * 2048) / 2048, e)
    if gradual:
        small = x.half().double()
        out = torch.where((x.abs() < 2**-14) & (small != 0), small, out)
    return torch.where(x.isfinite() & out.isfinite(), out, x)


def trace(program, how, dtypes=None):
    inputs, lines = program
    env = scope_of(inputs, how != "narrow")
    for name, expr in lines:
        value = eval(expr, env)
        if how in ("rounded", "gradual") and dtypes[name] == torch.half:
            value = round11(value, how == "gradual")
        env[name] = value
    return env


def events(program):
    """The lines that overflow or flush, each judged alone on its narrow operands."""
    inputs, lines = program
    env, found = scope_of(inputs, False), {}
    for i, (name, expr) in enumerate(lines):
        wide = (
            env
            | {n: env[n].double().clone() for n in uses(expr)}
            | {"H": torch.double, "W": torch.double}
        )
        want = eval(expr, wide)
        got = env[name] = eval(expr, env)
        if (want.isfinite() & ~got.isfinite()).any():
            found[i] = "overflow"
        elif ((want != 0) & (got == 0)).any():
            found[i] = "flush-all" if (got == 0).all() else "flush-some"
    return found


def distance(got, want):
    return ((got.double() - want).norm() / want.norm()).nan_to_num(torch.inf).item()


def label(program):
    last = program[1][-1][0]
    env = trace(program, "narrow")
    true = trace(program, "true")
    got, want = env[last], true[last]
    if any((true[name].isnan() | true[name].isposinf()).any() for name, _ in program[1]):
        return "unfit"  # float64 is no oracle where it fails itself
    if not want.isfinite().all() or not 1e-3 <= want.abs().max() <= 65504:
        return "unfit"
    if ((got.double() - want).abs() <= 0.01 * want.abs().amax(-1, keepdim=True)).all():
        return "healthy"
    if distance(got, want) > 0.25 and events(program):
        dtypes = {name: env[name].dtype for name, _ in program[1]}
        if all(
            distance(trace(program, how, dtypes)[last], want) < 0.05
            for how in ("rounded", "gradual")
        ):
            return "broken"
    return "unclear"


def function(program):
    inputs, lines = program
    source = (
        "def f():\n" + "".join(f"  {n} = {e}\n" for n, e in lines) + f"  return {lines[-1][0]}\n"
    )
    env = scope_of(inputs, False)
    exec(compile(source, "<program>", "exec"), env)
    return env["f"]


def watched(program, delay=0, **options):
    fn = function(program)
    with delayed(delay):
        return halfwatch.run(fn, **options)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.numpy().tobytes() == b.numpy().tobytes()


def in_place(program):
    """Each program with one op swapped for its in-place form, if the result keeps its bits."""
    inputs, lines = program
    result = function(program)()
    for i, (name, expr) in enumerate(lines):
        match = re.match(r"([xv]\d+)\.(\w+)\(", expr)
        if (
            not match
            or match[2] not in HAVE_IN_PLACE
            or any(match[1] in uses(e) for _, e in lines[i + 1 :])
        ):
            continue
        variant = inputs, [*lines[:i], (name, expr.replace("(", "_(", 1)), *lines[i + 1 :]]
        try:
            if same_bits(function(variant)(), result):
                yield variant
        except RuntimeError:
            pass


def blamed(report):
    return int(report.first.source.rsplit(":", 1)[1]) - 2


def failures(program, only=None):
    """The label, and {class: the program that shows it}."""
    kind, found = label(program), {}
    output, report = watched(program)
    if not same_bits(output, function(program)()):
        found["changed result"] = program
    if report.unobserved:
        found["unobserved"] = program
    if kind == "broken" and report.ok:
        found["miss"] = program
    if kind == "healthy" and report.first:
        found["false alarm"] = program
    if kind == "broken" and report.first and blamed(report) not in events(program):
        found["wrong blame"] = program
    if kind not in ("broken", "healthy") or only in ("miss", "false alarm", "wrong blame"):
        return kind, found

    def flips(name, other, variant):
        if other.ok != report.ok:
            right = other.ok == (kind == "healthy")
            found.setdefault(
                f"{name}: "
                + ("mends it" if right else "new miss" if other.ok else "new false alarm"),
                variant,
            )
        elif other.first and report.first and blamed(other) != blamed(report):
            found.setdefault(f"{name}: other op blamed", variant)

    for variant in in_place(program):
        at_once = watched(variant)[1]
        flips("in-place", at_once, variant)
        if at_once.ok == report.ok and (late := watched(variant, 3)[1]).ok != report.ok:
            flips("late and in-place", late, variant)
    flips("late", watched(program, 3)[1], program)
    with without_shortcuts():
        flips("no shortcuts", watched(program)[1], program)
    if kind == "broken" and watched(program, replay_bytes=0)[1].ok:
        found["miss without a budget"] = program
    return kind, found


def shrink(program, name):
    def smaller(inputs, lines):
        for end in range(1, len(lines)):
            yield inputs, live(lines[:end])
        for i, (victim, expr) in enumerate(lines[:-1]):
            for stand_in in dict.fromkeys(uses(expr)):
                rest = [(n, re.sub(rf"\b{victim}\b", stand_in, e)) for n, e in lines[i + 1 :]]
                yield inputs, live(lines[:i] + rest)
        for x, (seed, shape, scale, _) in inputs.items():
            if scale != 1 and any(x in uses(e) for _, e in lines):
                yield inputs | {x: (seed, shape, 1, False)}, lines

    while True:
        for candidate in smaller(*program):
            try:
                if name in failures(candidate, name)[1]:
                    program = candidate
                    break
            except (RuntimeError, IndexError):
                pass
        else:
            return program


def op_of(expr):
    match = re.search(r"(\w+)\(", expr)
    return match[1] if match else "index"


def cause(program, name):
    lines, found = program[1], events(program)
    if "in-place" in name:
        at = next(i for i, (_, e) in enumerate(lines) if op_of(e).endswith("_"))
        return f"{op_of(lines[at][1])} is " + (f"the {found[at]}" if at in found else "a consumer")
    if not found:
        return "no event in a single op"
    return f"{found[min(found)]} .. {op_of(lines[-1][1])}"


def show(program, name):
    inputs, lines = program
    used = {n for _, e in lines for n in uses(e)}
    given = ", ".join(f"{n}=make_input{s}" for n, s in inputs.items() if n in used)
    options = {"replay_bytes": 0} if "without" in name else {}
    output, report = watched(program, 3 if name.startswith("late") else 0, **options)
    first = report.first
    said = (
        f"{first.kind} in {first.op}: {first.consequence}"
        if first
        else f"ok {[n.consequence for n in report.notes if n.consequence]}"
    )
    off = distance(output, trace(program, "true")[lines[-1][0]])
    steps = "; ".join(f"{n} = {e}" for n, e in lines)
    return f"      {given}\n      {steps}\n      off by {off:.2%}; {said}"


def main(seed, count, most=100):
    torch.set_num_threads(1)
    labels, classes = collections.Counter(), collections.defaultdict(list)
    for i in range(count):
        program = generate(random.Random(f"{seed}/{i}"))
        kind, found = failures(program)
        labels[kind] += 1
        labels["healthy with an event"] += kind == "healthy" and bool(events(program))
        for name in found:
            classes[name].append(program)
    for name, programs in sorted(classes.items()):
        groups = collections.defaultdict(list)
        for program in programs[: 0 if "mends" in name else most]:
            small = failures(shrink(program, name))[1][name]
            groups[cause(small, name)].append(small)
        print(f"== {name}: {len(programs)}")
        for key, group in sorted(groups.items(), key=lambda item: -len(item[1])):
            print(f"  {len(group):3} x {key}")
            for small in sorted(group, key=lambda p: len(p[1]))[:2]:
                print(show(small, name))
    print(f"\nseed {seed}, {count} programs: {dict(labels)}")
    for name in sorted(
        {
            "miss",
            "false alarm",
            "wrong blame",
            "changed result",
            "late: new miss",
            "late: new false alarm",
            *classes,
        }
    ):
        pool = (
            ("broken",)
            if "miss" in name or "blame" in name
            else ("healthy",)
            if "alarm" in name
            else ("broken", "healthy")
        )
        total = count if name in ("changed result", "unobserved") else sum(labels[k] for k in pool)
        wrong = len(classes[name])
        print(f"{name:42} {wrong:5} of {total:6}  {wrong / max(total, 1):.2%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
