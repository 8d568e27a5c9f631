"""`compare`."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import reference
from flexattn.api import checks
from flexattn.api.attention import flex_attention
from flexattn.api.explanation import explain
from flexattn.api.preparation import AnyMask, ScoreMod, autocast
from flexattn.errors import PerformanceWarning
from flexattn.numerics.peers import Attention, Peers
from flexattn.numerics.table import Comparison, Errors
from flexattn.runtime.options import BACKENDS, FlexKernelOptions
from flexattn.sparsity.base_mask import MaskMod


def compare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: AnyMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    kernel_options: FlexKernelOptions | None = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    grad_out: Tensor | None = None,
) -> Comparison:
    """The error of out, dq, dk and dv against float64, for each backend and each of PyTorch's kernels that runs here.

    The reference holds every pair, at about 100 bytes each, so pass a few heads of a long sequence.

    Args:
        kernel_options: For flexattn's backends, each of which is tried whatever `BACKEND` says.
        grad_out: The output's gradient. By default a fixed draw from the normal distribution.

    The other arguments are `flex_attention`'s. No tensor's `grad` changes.
    """
    checks.check_tensors(query, key, value, ("batch", "heads", "length", "head dim"))
    call: dict[str, Any] = {"score_mod": score_mod, "block_mask": block_mask, "scale": scale, "enable_gqa": enable_gqa}
    call |= {"mask_mod": mask_mod, "align": align, "sink": sink}
    options: dict[str, Any] = {name: v for name, v in (kernel_options or {}).items() if not name.endswith("BACKEND")}
    explain(query, key, value, **call, kernel_options=options | {"BACKEND": "TORCH"})  # raises what the call would
    query = autocast(query)
    inputs = [query, key.to(query.dtype), value.to(query.dtype), _gradient_for(query, value, grad_out)]
    exact = _results(functools.partial(reference.flex_attention, **call), [tensor.double() for tensor in inputs])
    errors, skipped = {"rounding alone": _errors([result.to(query.dtype) for result in exact], exact)}, {}
    for backend in BACKENDS[1:]:
        name, own = f"flexattn {backend}", {**call, "kernel_options": options | {"BACKEND": backend}}
        try:
            explain(query, key, value, **own)
        except ValueError as refusal:
            skipped[name] = str(refusal).partition("which ")[2]
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PerformanceWarning)
            errors[name] = _errors(_results(functools.partial(flex_attention, **own), inputs), exact)
    for name, peer in Peers(query, key, call).by_name().items():
        with warnings.catch_warnings(record=True):  # SDPA warns of every backend that it was told not to use
            try:
                errors[name] = _errors(_results(peer, inputs), exact)
            except Exception as failure:  # whatever stops a peer belongs in the table
                skipped[name] = str(failure).strip().partition("\n")[0] or type(failure).__name__
    device = torch.cuda.get_device_name(query.device) if query.is_cuda else query.device.type
    title = f"Relative RMS error against float64: {tuple(query.shape)}, {key.shape[2]} keys, {query.dtype}, on {device}"
    return Comparison(title, errors, skipped)


def _gradient_for(query: Tensor, value: Tensor, grad_out: Tensor | None) -> Tensor:
    shape = (*query.shape[:3], value.shape[3])
    if grad_out is None:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(query)
    if grad_out.shape != shape:
        raise ValueError(f"grad_out is {tuple(grad_out.shape)}, but the output is {shape}")
    return grad_out.to(query)


@torch.inference_mode(False)
@torch.enable_grad()
def _results(attention: Attention, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output, and the gradients if it has any. `inputs` are the query, key, value and the output's gradient."""
    query, key, value = (tensor.detach().clone().requires_grad_() for tensor in inputs[:3])
    out = attention(query, key, value)
    gradients = torch.autograd.grad(out, (query, key, value), inputs[3].clone()) if out.requires_grad else ()
    return [out.detach(), *gradients]


def _errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> Errors:
    """Of a result that is exactly 0, the error is the absolute one."""
    pairs = zip(results, exact, strict=False)
    return Errors(
        *(float((got.double() - want).norm() / (want.norm() or max(want.numel(), 1) ** 0.5)) for got, want in pairs)
    )
