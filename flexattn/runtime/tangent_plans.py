"""The planners of the forward's tangent, and of the backward's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from flexattn.runtime import execution, options, plans, selection
from flexattn.runtime.environment import Environment, environment_of
from flexattn.runtime.execution import Given
from flexattn.runtime.spec import CHOSEN, PAGED, Operands, Spec
from flexattn.runtime.steps import Immediate, Steps
from flexattn.runtime.tangents import SHARDED_CALL, Direction, for_inputs, unsupported
from flexattn.templates.problem import HessianProduct, Problem, Results, ResultTangents, Tangents
from flexattn.templates.torch import tangents as tiled

Tensor = torch.Tensor

#: For each capture
Marks = tuple[bool, ...]

_WHAT = "forward mode or second derivative"


def tangent(spec: Spec, operands: Operands, direction: Direction) -> tuple[Tensor, ...]:
    """The forward's results, and the tangents of the first two."""
    environment = environment_of(operands.query.device, operands.query.dtype)
    settings = (spec.without_invariance(), tuple(direction.dual))
    return plans.run(_plan_tangent, settings, environment, (operands, direction.tensors))


def hessian(
    spec: Spec, learnable: Sequence[bool], operands: Operands, given: Given, found: ResultTangents, direction: Direction
) -> list[Tensor]:
    """As the backward's results. The statistics must be those of `tangent`."""
    environment = environment_of(operands.query.device, operands.query.dtype)
    settings = (spec.without_invariance(), tuple(learnable), tuple(direction.dual))
    return plans.run(_plan_hessian, settings, environment, (operands, given, found, direction.tensors))


def empty_tangents(steps: Steps, operands: Operands) -> ResultTangents:
    out = execution.empty_in_order_of(steps, operands.query, operands.value.shape[3])
    return ResultTangents(out, steps.new(operands.query.shape[:3], execution.accumulation_dtype(out.dtype)))


def _choice(spec: Spec, environment: Environment, operands: Operands) -> selection.Choice:
    """The forward's, for both: the backward must find an extreme maximum to the last bit."""
    if spec.layout == PAGED:
        raise NotImplementedError(unsupported(_WHAT, "a paged call, which is for inference"))
    if options.SHARDED in spec.options:
        raise NotImplementedError(unsupported(_WHAT, SHARDED_CALL))
    choice = selection.for_call(spec, environment, operands)
    if choice.name != "TORCH" and spec.sparsity == CHOSEN:
        raise NotImplementedError(
            unsupported(_WHAT, "key_indices in its kernels; pass kernel_options={'BACKEND': 'TORCH'}")
        )
    return choice


def _tangents_of(operands: Operands, tensors: Sequence[Tensor], dual: Marks) -> Tangents:
    inputs = operands.differentiable()
    if len(dual) != len(operands.captures) or len(tensors) != 3 + sum(dual) + (inputs[0] is not None):
        raise ValueError(f"flexattn is given {len(tensors)} tangents, and these captures are to have one: {dual}")
    sink, query, key, value, *captures = spread = for_inputs(tensors, dual)
    for primal, own in zip(inputs, spread, strict=True):
        if primal is not None and own is not None:
            _check_alike(own, primal.shape, primal.dtype)
    return Tangents(query, key, value, {slot: own for slot, own in enumerate(captures) if own is not None}, sink)


def _check_alike(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if tuple(tensor.shape) != tuple(shape) or tensor.dtype != dtype:
        raise ValueError(
            f"flexattn is given a tangent of {tensor.dtype} {tuple(tensor.shape)}, for {dtype} {tuple(shape)}"
        )


def _problem(
    steps: Steps, spec: Spec, environment: Environment, operands: Operands, given: Tangents, in_kernels: bool
) -> Problem:
    problem = execution.problem_of(steps, spec, environment, operands, backward=False, in_kernels=in_kernels)
    return dataclasses.replace(problem, tangents=given)


@torch.no_grad()
def _in_torch(
    function: Any, spec: Spec, environment: Environment, operands: Operands, given: Tangents, *buffers: Any
) -> None:
    function(_problem(Immediate(environment.device), spec, environment, operands, given, False), *buffers)


def _plan_tangent(
    steps: Steps, settings: tuple[Spec, Marks], environment: Environment, operands: Operands, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    spec, dual = settings
    choice, given = _choice(spec, environment, operands), _tangents_of(operands, tensors, dual)
    execution.check_operands(spec, operands)
    results, found = execution.empty_results(steps, operands), empty_tangents(steps, operands)
    is_empty = execution.has_no_pairs(spec, operands)
    execution.check_values(steps, choice, spec, environment, operands, is_empty)
    if is_empty:
        steps.do(Results.clear, results, operands.extras.sink, operands.offsets)
        steps.do(ResultTangents.clear, found, results.lse, given.sink)
        return *results, *found
    spec, operands = execution.with_needed_blocks(steps, spec, environment, operands)
    if choice.name == "TORCH" or environment.debugging:  # for its checks of the mods' indices
        steps.do(_in_torch, tiled.forward, spec, environment, operands, given, results, found)
    if choice.name != "TORCH":
        choice.load_for_tangents().forward(_problem(steps, spec, environment, operands, given, True), results, found)
    return *results, *found


def _plan_hessian(
    steps: Steps,
    settings: tuple[Spec, Marks, Marks],
    environment: Environment,
    operands: Operands,
    saved: Given,
    found: ResultTangents,
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    (spec, learnable, dual), sink, dtype = settings, operands.extras.sink, saved.log_sums.dtype
    choice, given = _choice(spec, environment, operands), _tangents_of(operands, tensors, dual)
    _check_alike(found.out, saved.out.shape, saved.out.dtype)
    _check_alike(found.lse, saved.log_sums.shape, dtype)
    is_empty = execution.has_no_pairs(spec, operands)
    gradients = execution.new_gradients(steps, operands, saved, learnable, is_empty)
    overlap = None if sink is None else steps.zeros(saved.log_sums.shape, dtype)
    if not is_empty:
        spec, operands = execution.with_needed_blocks(steps, spec, environment, operands)
        product = HessianProduct(gradients, ResultTangents(found.out, found.lse.contiguous()), overlap)
        if choice.name == "TORCH":
            steps.do(_in_torch, tiled.backward, spec, environment, operands, given, product)
        else:
            choice.load_for_tangents().backward(_problem(steps, spec, environment, operands, given, True), product)
    results = execution.finished_gradients(steps, operands, gradients)
    if sink is not None:
        of_rows = (gradients.maxima, gradients.log_sums, gradients.overlap, overlap, gradients.grad_lse, found.lse)
        results.append(steps.made(sink.shape, dtype, _of_sink, sink, given.sink, *of_rows))
    return results


def _of_sink(sink: Tensor, sink_tangent: Tensor, *of_rows: Any) -> Tensor:
    maxima, log_sums, overlap, overlap_tangent, grad_lse, lse_tangent = of_rows
    delta = overlap if grad_lse is None else overlap - grad_lse
    moved = (sink_tangent[:, None] - lse_tangent) * delta + overlap_tangent
    return execution.sink_gradient(sink, maxima, log_sums, moved, None)
