"""Rewrites a program for a call that holds all the samples of a `vmap`."""

import dataclasses
import functools
from collections.abc import Sequence

from flexattn.tracing import terms
from flexattn.tracing.program import READ, Ref, Step, references, text_of
from flexattn.tracing.validation import checked_program

_OWN_INDEX, _SAMPLE = Ref("v", 0), Ref("v", 1)


def folded(text: str, ints: Sequence[int], axis: int, size: int, by_sample: tuple[bool, ...]) -> tuple[str, list[int]]:
    """The program and its ints, where each sample has `size` of the batch entries (axis 0) or of the heads.

    The mods see their own sample's `b` or `h`. The captures that are marked get the sample as their first index.
    """
    rewritten = _folded(text, Ref("a", 1 + axis), by_sample)
    return (text, list(ints)) if rewritten is None else (rewritten, [*ints, max(size, 1)])


@functools.lru_cache(maxsize=256)
def _folded(text: str, index: Ref, by_sample: tuple[bool, ...]) -> str | None:
    program = checked_program(text)
    arguments = [program.score, program.mask, *((*step.args, *step.kwargs.values()) for step in program.steps)]
    if not any(by_sample) and index not in references(arguments):
        return None
    moved = lambda ref: _OWN_INDEX if ref == index else Ref("v", ref.index + 2) if ref.kind == "v" else ref
    size = Ref("i", program.ints)
    steps = [Step(name, (index, size), {}, program.index_dtype) for name in ("torch.remainder", "torch.floor_divide")]
    for step in (terms.with_refs(step, moved) for step in program.steps):
        if step.function == READ and by_sample[step.args[0]]:
            step = dataclasses.replace(step, args=(step.args[0], (_SAMPLE, *step.args[1])))
        steps.append(step)
    captures = tuple((dtype, ndim + own) for (dtype, ndim), own in zip(program.captures, by_sample, strict=True))
    score, mask = (root and moved(root) for root in (program.score, program.mask))
    fields = {"captures": captures, "ints": program.ints + 1, "steps": tuple(steps), "score": score, "mask": mask}
    return text_of(dataclasses.replace(program, **fields))  # type: ignore[arg-type]
