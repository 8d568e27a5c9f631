"""The planners of a forward and a backward: they allocate the results, pick the backend and hand over."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn.compiler import lowering, windows
from flexattn.compiler.target import on_device
from flexattn.runtime import operand_checks, options, plans, selection, value_checks
from flexattn.runtime.environment import Environment, environment_of
from flexattn.runtime.spec import CHOSEN, LISTS, MAP, NO_BLOCKS, PAGED, STATES, Operands, Spec
from flexattn.runtime.steps import Immediate, Steps
from flexattn.sparsity import chosen, classification, states
from flexattn.sparsity.states import count_blocks
from flexattn.templates.problem import Blocks, Gradients, Problem, Results
from flexattn.templates.torch import backend as tiled
from flexattn.templates.torch.weights import fill_chosen_weights, fill_weights

Tensor = torch.Tensor

#: A call's spec, and for each capture whether it gets a gradient
BackwardSpec = tuple[Spec, tuple[bool, ...]]


class Given(NamedTuple):
    """What a backward takes besides the operands."""

    out: Tensor
    max_scores: Tensor
    log_sums: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


def forward(spec: Spec, operands: Operands, learns: bool = False) -> tuple[Tensor, ...]:
    """As `Results` has them. If it `learns`, the backward's kernels are compiled beside any of its own."""
    environment = environment_of(operands.query.device, operands.query.dtype)
    return plans.run(plan_forward, spec, environment, (operands,), _usual_backward if learns else None)


def output(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    """Only the first of those, so that the statistics need no allocations of their own."""
    return plans.run(_plan_output, spec, environment_of(operands.query.device, operands.query.dtype), (operands,))


def forward_into(out: Tensor, spec: Spec, operands: Operands, with_statistics: bool) -> tuple[Tensor, ...]:
    """As one of those two. The call is paged, and `out` may have any strides."""
    environment = environment_of(operands.query.device, operands.query.dtype)
    return plans.run(plan_forward if with_statistics else _plan_output, spec, environment, (operands, out))


def backward(spec: Spec, learnable: Sequence[bool], operands: Operands, given: Given) -> list[Tensor]:
    """The gradients of query, key, value, the learnable captures, and the sink if there is one."""
    environment = environment_of(operands.query.device, operands.query.dtype)
    return plans.run(plan_backward, (spec, tuple(learnable)), environment, (operands, given))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def memory_order(tensor: Tensor) -> list[int]:
    """Of batch, heads and length, outermost first."""
    order = [0, 1, 2]
    if all(stride > 0 for stride in tensor.stride()[:3]):
        for left in (0, 1, 0):  # a stable sort that takes symbolic strides
            if tensor.stride(order[left]) < tensor.stride(order[left + 1]):
                order[left], order[left + 1] = order[left + 1], order[left]
    return order


def empty_in_order_of(steps: Steps, tensor: Tensor, width: int) -> Tensor:
    """Batch, heads and length lie in memory in `tensor`'s order, and the head dimension is innermost."""
    return steps.new((*tensor.shape[:3], width), tensor.dtype, (*memory_order(tensor), 3))


def empty_results(steps: Steps, operands: Operands, out: Tensor | None = None) -> Results:
    rows, dtype = operands.query.shape[:3], accumulation_dtype(operands.query.dtype)
    out = empty_in_order_of(steps, operands.query, operands.value.shape[3]) if out is None else out
    return Results(out, *(steps.new(rows, dtype) for _ in range(3)))


def empty_input_gradients(steps: Steps, operands: Operands) -> list[Tensor]:
    return [empty_in_order_of(steps, tensor, tensor.shape[3]) for tensor in operands[:3]]


def has_no_pairs(spec: Spec, operands: Operands) -> bool:
    sizes = (*operands.query.shape, *operands.key.shape, operands.extras.key_room(operands.key))
    return any(size == 0 for size in (*sizes, *(operands.mask[0].shape if spec.sparsity == CHOSEN else ())))


def check_operands(spec: Spec, operands: Operands) -> None:
    operand_checks.check(*operands[:3], paged=spec.layout == PAGED)
    if (lists := spec.chosen(operands)) is not None:
        chosen.check_shapes(lists, operands.query, operands.key, operands.offsets is not None)


def plan_forward(
    steps: Steps, spec: Spec, environment: Environment, operands: Operands, out: Tensor | None = None
) -> tuple[Tensor, ...]:
    check_operands(spec, operands)
    if options.INVARIANT in spec.options:
        operand_checks.check_invariant(operands.query.shape[2], operands.extras.key_room(operands.key))
    choice, results = selection.for_call(spec, environment, operands), empty_results(steps, operands, out)
    is_empty = has_no_pairs(spec, operands)
    check_values(steps, choice, spec, environment, operands, is_empty)
    if is_empty:
        steps.do(Results.clear, results, operands.extras.sink, operands.offsets)
        return tuple(results)
    spec, operands = with_needed_blocks(steps, spec, environment, operands)
    if environment.debugging and choice.name != "TORCH":
        steps.do(_forward_in_torch, spec, environment, operands, results)  # for its checks of the mods' indices
    _attend(steps, choice, spec, environment, operands, results)
    return tuple(results)


def check_values(
    steps: Steps, choice: selection.Choice, spec: Spec, environment: Environment, operands: Operands, is_empty: bool
) -> None:
    if choice.name == "TORCH" or environment.debugging:
        steps.do(value_checks.check, spec, operands)
    elif is_empty or operands.key_counts is not None:
        steps.do(value_checks.assert_on_device, spec, operands, is_empty)


def _plan_output(*arguments: Any) -> tuple[Tensor, ...]:
    return plan_forward(*arguments)[:1]


def _attend(
    steps: Steps, choice: selection.Choice, spec: Spec, environment: Environment, operands: Operands, results: Results
) -> None:
    backend = choice.load()
    if choice.name == "TORCH":
        steps.do(_forward_in_torch, spec, environment, operands, results)
    else:
        problem = problem_of(steps, spec, environment, operands, backward=False, in_kernels=True)
        backend.forward(dataclasses.replace(problem, backend=choice.name), results)


def plan_backward(
    steps: Steps, settings: BackwardSpec, environment: Environment, operands: Operands, given: Given
) -> list[Tensor]:
    (spec, learnable), sink = settings, operands.extras.sink
    choice, is_empty = selection.for_call(spec, environment, operands, backward=True), has_no_pairs(spec, operands)
    if not is_empty:
        spec, operands = with_needed_blocks(steps, spec, environment, operands)
    # An extreme maximum must be this backend's, to the last bit.
    if selection.changes_arithmetic(spec, environment, operands) and not is_empty:
        spec = spec.without_invariance()
        _attend(steps, choice, spec, environment, operands, again := empty_results(steps, operands))
        given = given._replace(max_scores=again.max_scores, log_sums=again.log_sums)
    gradients = new_gradients(steps, operands, given, learnable, is_empty)
    gradients = gradients._replace(may_join=options.VALUE_IS_KEY in spec.options)
    if not is_empty:
        backend = choice.load()
        if choice.name == "TORCH":
            steps.do(_backward_in_torch, spec, environment, operands, gradients)
        else:
            backend.backward(problem_of(steps, spec, environment, operands, backward=True, in_kernels=True), gradients)
    results = finished_gradients(steps, operands, gradients)
    if sink is not None:
        of_rows = (gradients.maxima, gradients.log_sums, gradients.overlap, gradients.grad_lse)
        results.append(steps.made(sink.shape, gradients.log_sums.dtype, sink_gradient, sink, *of_rows))
    return results


def new_gradients(
    steps: Steps, operands: Operands, given: Given, learnable: Sequence[bool], is_empty: bool
) -> Gradients:
    """For a backend to fill. A call that `has_no_pairs` needs none, and gets zeros."""
    (out, maxima, log_sums, grad_out, grad_lse), sink, overlap = given, operands.extras.sink, None
    (dq, dk, dv), dtype = empty_input_gradients(steps, operands), log_sums.dtype
    if sink is not None:
        maxima, overlap = steps.made(maxima.shape, dtype, _with_sink, maxima, sink), steps.zeros(maxima.shape, dtype)
    sums = {slot: steps.zeros(operands.captures[slot].shape, dtype) for slot, wanted in enumerate(learnable) if wanted}
    if is_empty:
        for gradient in (dq, dk, dv):
            steps.do(Tensor.zero_, gradient)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    return Gradients(out, maxima.contiguous(), log_sums.contiguous(), grad_out, grad_lse, dq, dk, dv, sums, overlap)


def finished_gradients(steps: Steps, operands: Operands, gradients: Gradients) -> list[Tensor]:
    """Of query, key, value and the learnable captures, each in its own dtype."""
    sums = (_converted(steps, total, operands.captures[slot].dtype) for slot, total in gradients.captures.items())
    return [gradients.dq, gradients.dk, gradients.dv, *sums]


def _converted(steps: Steps, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else steps.made(tensor.shape, dtype, Tensor.to, tensor, dtype)


def _with_sink(max_scores: Tensor, sink: Tensor) -> Tensor:
    return max_scores.maximum(sink[:, None])


def sink_gradient(sink: Tensor, maxima: Tensor, log_sums: Tensor, overlap: Tensor, grad_lse: Tensor | None) -> Tensor:
    """A sink is a key whose value is 0."""
    by_row = (sink[:, None] - maxima - log_sums).exp() * (-overlap if grad_lse is None else grad_lse - overlap)
    return by_row.where(log_sums != -torch.inf, 0).sum((0, 2))


def _usual_backward(spec: Spec, operands: tuple[Operands]) -> tuple[plans.Planner, BackwardSpec]:
    spec = spec.with_value_as_key() if operands[0].key is operands[0].value else spec
    return _plan_usual_backward, (spec, tuple(capture.requires_grad for capture in operands[0].captures))


def _plan_usual_backward(steps: Steps, settings: BackwardSpec, environment: Environment, operands: Operands) -> None:
    """For a gradient that lies in memory as the output does."""
    out, _, max_scores, log_sums = empty_results(steps, operands)
    plan_backward(steps, settings, environment, operands, Given(out, max_scores, log_sums, out, None))


@torch.no_grad()
def _forward_in_torch(spec: Spec, environment: Environment, operands: Operands, results: Results) -> None:
    tiled.forward(problem_of(Immediate(environment.device), spec, environment, operands, backward=False), results)


@torch.no_grad()
def _backward_in_torch(spec: Spec, environment: Environment, operands: Operands, gradients: Gradients) -> None:
    tiled.backward(problem_of(Immediate(environment.device), spec, environment, operands, backward=True), gradients)


def empty_weights(
    heads: Tensor,
    rows: Tensor,
    query: Tensor,
    key: Tensor,
    mask: Sequence[Tensor],
    block_size: Sequence[int],
    words: str,
) -> Tensor:
    """Over chosen keys, `heads` only counts: the result has all the query heads, or all the key heads."""
    width = mask[0].shape[3] * block_size[1] if options.LISTS_KEYS in words else key.shape[2]
    return query.new_empty(
        (query.shape[0], heads.shape[0], rows.shape[0], width), dtype=accumulation_dtype(query.dtype)
    )


def weights(spec: Spec, operands: Operands, heads: Tensor, rows: Tensor) -> Tensor:
    if spec.sparsity == CHOSEN:
        environment = environment_of(operands.query.device, operands.query.dtype)
        return plans.run(_plan_chosen_weights, spec, environment, (operands, rows))[0]
    check_operands(spec, operands)
    value_checks.check(spec, operands)
    result = empty_weights(heads, rows, operands.query, operands.key, (), (), spec.options).zero_()
    if result.numel():
        with on_device(device := result.device):
            problem = problem_of(Immediate(device), spec, environment_of(device), operands, backward=False)
            fill_weights(problem, heads, rows, result)
    return result


def _plan_chosen_weights(
    steps: Steps, spec: Spec, environment: Environment, operands: Operands, rows: Tensor
) -> tuple[Tensor]:
    check_operands(spec, operands)
    choice, is_empty = selection.for_call(spec, environment, operands), has_no_pairs(spec, operands)
    (batch, heads, _, _), sums_heads = operands.query.shape, options.SUMS_HEADS in spec.options
    shape = (batch, operands.key.shape[1] if sums_heads else heads, rows.shape[0])
    result = steps.zeros(
        (*shape, operands.mask[0].shape[3] * spec.block_size[1]), accumulation_dtype(operands.query.dtype)
    )
    check_values(steps, choice, spec, environment, operands, is_empty)
    if is_empty or rows.shape[0] == 0:
        return (result,)
    backend: Any = choice.load()
    if choice.name == "TORCH" or environment.debugging:
        steps.do(_weigh_in_torch, spec, environment, operands, rows, result)
    else:
        backend.weigh(problem_of(steps, spec, environment, operands, backward=False), rows, result, sums_heads)
    return (result,)


def _weigh_in_torch(spec: Spec, environment: Environment, operands: Operands, rows: Tensor, result: Tensor) -> None:
    problem = problem_of(Immediate(environment.device), spec, environment, operands, backward=False)
    fill_chosen_weights(problem, rows, result)


def problem_of(
    steps: Steps, spec: Spec, environment: Environment, operands: Operands, backward: bool, in_kernels: bool = False
) -> Problem:
    mods, settings = spec.mods(operands), options.decode(spec.options, backward)
    repeatable = environment.deterministic if settings.deterministic is None else settings.deterministic
    query, key, value, *_, scale, _, offsets, extras = operands
    blocks, window = _blocks(steps, spec, operands, in_kernels), _window(spec, operands)
    size = None if blocks is None and window is None else spec.block_size
    given = (query, key, value, mods, scale, blocks, window, size, spec.bottom_right)
    modes = (settings.tuning, repeatable, environment.tf32)
    return Problem(
        steps,
        *given,
        *modes,
        offsets,
        extras,
        settings.invariant,
        spec.chosen(operands),
        may_decode=settings.may_decode,
    )


def _window(spec: Spec, operands: Operands) -> windows.Window | None:
    follows_mod = spec.sparsity == NO_BLOCKS or options.BUILT in spec.options.split()
    if spec.layout == PAGED or not follows_mod or operands.key_counts is not None:
        return None
    return windows.window_of(spec.program, spec.mods(operands).ints, (operands.query.shape[2], operands.key.shape[2]))


def with_needed_blocks(steps: Steps, spec: Spec, environment: Environment, operands: Operands) -> tuple[Spec, Operands]:
    """For a call that came without blocks, and whose numbers turn out too large for a window's arithmetic."""
    if spec.sparsity != NO_BLOCKS or spec.layout == PAGED or lowering.outline(spec.program).mask is None:
        return spec, operands
    if _window(spec, operands) is not None:
        return spec, operands
    grid = classification.grid_of_call(spec, operands)
    settings = classification.MaskSpec(spec.program, spec.constants, spec.block_size, spec.bottom_right)
    of_mods = (operands.captures, operands.ints, operands.floats)
    blocks = classification.plan_states(steps, settings, environment, of_mods, grid.shape, grid.offsets)
    spec = spec._replace(sparsity=STATES, options=f"{spec.options} {options.BUILT}")
    return spec, operands._replace(mask=(blocks, *grid.offsets))


def _blocks(steps: Steps, spec: Spec, operands: Operands, in_kernels: bool) -> Blocks | None:
    if spec.sparsity in (NO_BLOCKS, CHOSEN):
        return None
    mask, size, follows_mod = operands.mask, spec.block_size, options.BUILT in spec.options.split()
    if spec.sparsity == LISTS:
        columns = count_blocks(operands.key.shape[2], size[1])
        if in_kernels:
            from flexattn.templates import classifier  # Triton may be missing

            blocks = classifier.from_lists(steps, mask, columns)
        else:
            blocks = states.from_lists(mask, columns)[(None,) * (3 - mask[0].ndim)]
        return Blocks(blocks, size, operands.key_counts, follows_mod=follows_mod)
    blocks = states.stored(mask[0])
    if operands.offsets is not None:
        return Blocks(blocks, size, built_for=mask[1:], follows_mod=follows_mod)
    if spec.sparsity == MAP:
        has_mod = lowering.outline(spec.program).mask is not None
        blocks = steps.made(blocks.shape, torch.uint8, states.from_map, blocks, has_mod)
    return Blocks(blocks, size, operands.key_counts, is_built=spec.sparsity != MAP, follows_mod=follows_mod)
