"""Seeded random mods. Each is Python source, so that a failing one can be read and run."""

import random

import torch

SIZE = 257

#: For each kind of value: how to make one from others, and the leaves. `{i}` is an integer, `{l}` a huge one, `{f}` a
#: float, `{t}` a truth, `{s}` a score, `{p}` a sum of positions, `{n}` a constant, `{d}` a divisor, `{c}` a comparison.
GRAMMAR = {
    "n": ([], ["-70", "-16", "-1", "0", "1", "3", "16", "40", "64", "150"]),
    "d": ([], ["-64", "-7", "-1", "2", "3", "16", "50", "128"]),
    "c": ([], ["<", "<=", ">", ">=", "<", ">=", "==", "!="]),
    "p": (
        ["({p} + {n})", "({n} - {p})", "({p} * {d})", "({p} + 9 * h)", "{p}.long()"],
        ["(q - kv)", "(kv - q)", "(q + 5 - kv)", "(q + kv)", "(2 * kv - q)", "q", "kv"],
    ),
    "i": (
        [
            *(f"({{i}} {op} {{i}})" for op in "+ - - * ^ & |".split()),
            *(f"({{i}} {op} {{d}})" for op in "// // % % * &".split()),
            "({i} + {n})",
            "({i} // ({i} % 5 + 1))",
            "({i} % (-2 - {i} % 9))",
            "torch.div({i}, 7, rounding_mode='trunc')",
            "torch.fmod({i}, 24)",
            "({i} >> 4)",
            "({i} << 24)",
            "({i} * 30000000)",
            "({i} + 2147483600)",
            "{i}.abs()",
            "(~{i})",
            "{i}.clamp(-20, 90)",
            "torch.maximum({i}, {i})",
            "{i}.to(torch.int8).int()",
            "{i}.to(torch.uint8).int()",
            "{l}.int()",
            "{i}.int()",
            "({i} ** 2)",
            "{f}.nan_to_num().clamp(-1e6, 1e6).int()",
            "torch.where({t}, {i}, {i})",
            "shuffled[{i} % SIZE]",
            "grid[{i} // 32 % 9, {i} // 16 % 9]",
        ],
        [
            "q",
            "kv",
            "(q - kv)",
            "(kv - q)",
            "(q - kv)",
            "(q + b - h)",
            "rising[q]",
            "rising[kv]",
            "rising[shuffled[kv]]",
        ],
    ),
    "l": (
        ["({l} - {l})", "({l} + {l})", "({l} * {l})", "({l} ^ {l})", "({l} // 1000)", "{l}.abs()", "({l} * 2**58)"],
        [
            "(q - (2**63 - 1))",
            "(kv // 2**40)",
            "((q - kv) * 2**31)",
            "(q - kv).long()",
            "huge[q]",
            "huge[kv]",
            "rising[kv].long()",
        ],
    ),
    "f": (
        [
            *(f"({{f}} {op} {{f}})" for op in "+ - - * /".split()),
            "({f} * 0.1)",
            "({i} / 8)",
            "{f}.abs()",
            "{f}.floor()",
            "{f}.half().float()",
            "{f}.double().sqrt().float()",
            "({f} * 0.05).tanh()",
            "{f}.abs().log()",
            "({f} % 16.0)",
            "torch.minimum({f}, {f})",
            "torch.where({t}, {f}, {f})",
        ],
        ["(q - kv).float()", "(q * 0.1 - kv * 0.1)", "times[q]", "times[kv]", "(times[q] - times[kv])", "(kv * 0.5)"],
    ),
    "t": (
        [
            *(["({i} {c} {n})", "({i} {c} {i})", "({f} {c} {n})"] * 2),
            *("({f} {c} {f})", "({l} {c} {l})", "({l} {c} {n})", "{f}.isnan()"),
            *("({t} & {t})", "({t} | {t})", "({t} ^ {t})", "(~{t})", "torch.where({t}, {t}, {t})"),
        ],
        ["(q >= kv)", "(rising[q] == rising[kv])", "(q - kv < 40)", "(kv % 64 < 20)"],
    ),
    # Masks that may be a range
    "r": (
        ["({r} & {r})", "({r} & {r})", "(~{r})", "({r} & {t})"],
        [
            "({p} {c} {n})",
            "({p} {c} {p})",
            "({p}.abs() <= 40)",
            "({p} {c} rising[q])",
            "({p} {c} rising[kv] * 2)",
            "({p} {c} huge[q])",
            "({p} + 2147483600 {c} {n})",
            "({p}.int() + 2147483600 {c} {n})",
            "({p} >= {p} - (2**63 - 1))",
            "({p} + shuffled[b] {c} {p})",
        ],
    ),
    "s": (
        [
            *("({s} + {a})", "({s} - {a})", "({a} + {s})", "({s} + {a} + {a})", "({s} * {g})", "({g} * {s})"),
            *("({s} / {g})", "(-{s})", "({s} + {s})", "({s} - 0.5 * {s})", "({s} * {s}.sigmoid())", "{s}.tanh()"),
            *("(30 * ({s} / 30).tanh())", "torch.where({t}, {s}, {s})", "{s}.clamp(-1.3, 1.1)", "{s}.relu()"),
        ],
        ["s"],
    ),
    # Summands and factors that do not depend on the score
    "a": (
        ["({a} * {g})", "({a} - {a})", "{a}.sin()", "torch.where(q >= kv, {a}, {a})"],
        [
            *("weights[h, q]", "weights[b, kv]", "weights[h, (q - kv) // 2]", "weights[h, shuffled[kv - q]]"),
            *("weights[0, (q ^ kv) & 63]", "weights[q, kv]", "weights[1, h]", "weights[h, kv // 7].exp()"),
            *("(weights[2, h] * {p} / 300)", "(0.01 * {p}.abs())", "(q - kv).abs().float().log1p()"),
        ],
    ),
    "g": ([], ["0.7", "-1.5", "2", "(weights[3, h] + 4)", "(weights[4, q] + 4)", "(weights[5, kv] + 4)"]),
}


def draw(rng, kind, depth):
    rules, leaves = GRAMMAR[kind]
    text = rng.choice(rules if rules and depth > 0 and rng.random() < 0.85 else leaves)
    first, *parts = text.split("{")
    return first + "".join(draw(rng, part[0], depth - 1) + part[2:] for part in parts)


def sources(seed, kind, count, depth=3):
    rng = random.Random(seed)
    return [draw(rng, kind, depth) for _ in range(count)]


def tensors(device="cpu"):
    """`shuffled` is unsorted, `huge` comes close to both ends of int64, and `times` has NaN and inf."""
    generator = torch.Generator().manual_seed(0)
    rising = (torch.rand(SIZE, generator=generator) < 0.03).cumsum(0).int() * 20
    times = torch.arange(SIZE) * 0.3
    times[[70, 71, 150, 200]] = torch.tensor([torch.nan, -0.0, torch.inf, -torch.inf])
    huge = torch.tensor([2**63 - 300, 5, -(2**63), 2**40, -90]).repeat_interleave(52)[:SIZE] + torch.arange(SIZE)
    made = {
        "rising": rising,
        "shuffled": torch.randperm(SIZE, generator=generator).int(),
        "grid": torch.randint(-50, 50, (9, 9), generator=generator, dtype=torch.int32),
        "huge": huge,
        "times": times,
        "weights": torch.randn(SIZE, SIZE, generator=generator).clamp(-3, 3),
    }
    return {name: tensor.to(device) for name, tensor in made.items()}


def mask_mod(source, captured):
    return eval(f"lambda b, h, q, kv: {source}", {"torch": torch, "SIZE": SIZE, **captured})


def score_mod(source, captured):
    return eval(f"lambda s, b, h, q, kv: {source}", {"torch": torch, "SIZE": SIZE, **captured})


def positions(batch, heads, q_len, kv_len, shift=0):
    """b, h, q and kv, which broadcast against each other."""
    ranges = [torch.arange(size) for size in (batch, heads, q_len, kv_len)]
    b, h, q, kv = (values.view(-1, *[1] * (3 - axis)) for axis, values in enumerate(ranges))
    return b, h, q + shift, kv
