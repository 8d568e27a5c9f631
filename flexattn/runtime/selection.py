"""Which backend runs a call, and why."""

import importlib
from typing import Any, NamedTuple

import torch

from flexattn.compiler.target import has_triton, interpreting, target_of
from flexattn.errors import warn_once
from flexattn.runtime.environment import Environment
from flexattn.runtime.options import INVARIANT, Options, backend_name, decode
from flexattn.runtime.spec import CHOSEN, PAGED, Operands, Spec
from flexattn.templates.problem import Backend, TangentBackend

_MODULES = {"HOPPER": "hopper", "TRITON": "triton", "TORCH": "torch"}

#: The folders of the kernels that HOPPER and TRITON share, and of those that only HOPPER takes beside its usual ones
_SHARED = {
    "decoding": "the decoding kernel",
    "paged": "the kernels for a paged cache",
    "chosen": "the kernels for chosen keys",
    "wide": "its forward for wide heads",
    "triton": "TRITON's kernels, having none of its own for these head dims",
}

#: Head dims of the portable kernels: the widest whose tiles fit every card, and the widest of all
_ALWAYS_FITS, _WIDEST_HEAD = 512, 1024


class Job(NamedTuple):
    environment: Environment
    dtype: torch.dtype
    head_dims: tuple[int, int]
    shared: str | None = None  # one of `_SHARED`, if HOPPER and TRITON would both run it with that

    @property
    def device(self) -> torch.device:
        return self.environment.device


class Choice(NamedTuple):
    name: str
    reason: str
    warning: str | None = None
    shared: str | None = None

    def load(self) -> Backend:
        return self._imported(f"{self.shared or _MODULES[self.name]}.backend")

    def load_for_tangents(self) -> TangentBackend:
        """A call for a `shared` kernel may have any dtype and head dim that TRITON takes."""
        return self._imported(f"{_MODULES['TRITON' if self.shared else self.name]}.tangents")

    def _imported(self, module: str) -> Any:
        """Late, since Triton may be missing."""
        if self.warning:
            warn_once(self.warning)
        return importlib.import_module(f"flexattn.templates.{module}")


def for_call(spec: Spec, environment: Environment, operands: Operands, backward: bool = False) -> Choice:
    shared = _shared_kernels(spec, environment, operands, backward)
    return choose(_job(environment, operands)._replace(shared=shared), decode(spec.options, backward))


def means_portable_templates(spec: Spec, environment: Environment, operands: Operands, backward: bool = False) -> bool:
    """The lengths are looked at last: under `torch.compile`, each comparison of them becomes a guard."""
    portable = means_triton(_job(environment, operands), decode(spec.options, backward))
    return portable and _shared_kernels(spec, environment, operands, backward) is None


def changes_arithmetic(spec: Spec, environment: Environment, operands: Operands) -> bool:
    """Whether the user named TORCH for one direction alone, or its products have other shapes in the forward."""
    if INVARIANT in spec.options and for_call(spec, environment, operands).name == "TORCH":
        return True
    if decode(spec.options, False).backend == decode(spec.options, True).backend:
        return False
    forward, backward = (for_call(spec, environment, operands, is_backward).name for is_backward in (False, True))
    return (forward == "TORCH") != (backward == "TORCH")


def _job(environment: Environment, operands: Operands) -> Job:
    return Job(environment, operands.query.dtype, (operands.key.shape[3], operands.value.shape[3]))


def _shared_kernels(spec: Spec, environment: Environment, operands: Operands, backward: bool) -> str | None:
    job = _job(environment, operands)
    is_wide = _takes_wide_heads(spec, job, backward)
    is_plain = INVARIANT not in spec.options and operands.extras.seeds is None and operands.key_counts is None
    if is_wide and is_plain and not backward:
        return "wide"
    if spec.sparsity == CHOSEN:
        return "chosen"
    if is_wide and spec.layout != PAGED and (backward or INVARIANT not in spec.options):
        return "decoding" if not backward and _decodes(spec, environment, operands) else "triton"
    if backward or spec.layout == PAGED:
        return None if backward else "paged"
    if INVARIANT in spec.options and not _may_take_hopper(job, decode(spec.options, False)):
        return "decoding"  # the portable forward has another order of sums
    return "decoding" if _decodes(spec, environment, operands) else None


def wide_cut(key_dim: int, value_dim: int) -> tuple[int, int] | None:
    """How the forward for wide heads cuts these, if it takes them: the columns of each half of the values, and the
    keys' further ones."""
    half = 256 if value_dim > 256 else 128
    if key_dim <= 256 or value_dim <= 128 or value_dim > 512 or key_dim > 2 * half + 64 or key_dim % 8 or value_dim % 8:
        return None
    return half, 64 * (key_dim > 2 * half)


def _takes_wide_heads(spec: Spec, job: Job, backward: bool) -> bool:
    if job.head_dims[0] <= 256 or wide_cut(*map(int, job.head_dims)) is None:
        return False
    return _may_take_hopper(job._replace(head_dims=(64, 64)), decode(spec.options, backward))


def _may_take_hopper(job: Job, options: Options | None = None) -> bool:
    return _named(job.environment, options) in ("AUTO", "HOPPER") and not _hopper_obstacle(job)


def _decodes(spec: Spec, environment: Environment, operands: Operands) -> bool:
    """The queries are too few to fill a tile, or to give every processor one. That kernel has no dropout."""
    if environment.packaged:  # only the portable templates can become part of a package
        return False
    (batch, heads, q_len, _), kv_len = operands.query.shape, operands.key.shape[2]
    packed = 1 if operands.offsets is None else operands.offsets.sequences
    if operands.extras.seeds is not None or not decode(spec.options, False).may_decode or kv_len < 8 * q_len:
        return False
    if q_len <= 16 * packed:
        return True
    return bool(q_len <= 128 * packed and batch * packed * heads <= 64 and kv_len >= 2048 * packed)


def choose(job: Job, options: Options) -> Choice:
    choice = _choose_backend(job, options)
    if job.shared and choice.name != "TORCH":
        return Choice(choice.name, f"{choice.reason}; it takes {_SHARED[job.shared]}", shared=job.shared)
    return choice


def _choose_backend(job: Job, options: Options) -> Choice:
    obstacles = {"HOPPER": _hopper_obstacle(job), "TRITON": _triton_obstacle(job), "TORCH": None}
    origin, name = "kernel_options" if options.backend else "FLEXATTN_BACKEND", _named(job.environment, options)
    if name != "AUTO":
        if obstacles[name]:
            raise ValueError(f"{origin} names the {name} backend, which {obstacles[name]}")
        slower = options.backend == "TRITON" and obstacles["HOPPER"] is None
        advice = "flexattn: kernel_options names the TRITON backend, but on this GPU AUTO is faster"
        return Choice(name, f"{origin} names it", advice if slower else None)
    if job.device.type != "cuda":
        return Choice("TORCH", f"the tensors are on {job.device.type}")
    name = next(name for name, obstacle in obstacles.items() if obstacle is None)
    if name == "HOPPER":
        return Choice(name, "it is the fastest, and can run this call")
    faster = "HOPPER" if name == "TRITON" else "TRITON"
    reason = f"{faster} {obstacles[faster]}"
    warns = name == "TORCH" or _is_hopper(job.device)
    return Choice(name, reason, f"flexattn: using the slower {name} backend, since {reason}" if warns else None)


def _named(environment: Environment, options: Options | None = None) -> str:
    return (options and options.backend) or backend_name(environment.backend or "AUTO", "FLEXATTN_BACKEND")


def means_triton(job: Job, options: Options) -> bool:
    """As `choose`, but a named backend's obstacles are left for the call to raise."""
    name = _named(job.environment, options)
    return (choose(job, options).name if name == "AUTO" else name) == "TRITON"


def builds_masks_with_triton(environment: Environment) -> bool:
    asked = _named(environment)
    wanted = asked == "TRITON" or (asked != "TORCH" and environment.kind == "cuda")
    return wanted and not environment.debugging and _triton_obstacle(Job(environment, torch.float32, (1, 1))) is None


def prefers_hopper(environment: Environment) -> bool:
    """For the calls that name no backend, and that HOPPER can run."""
    return _may_take_hopper(Job(environment, torch.float16, (64, 64)))


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and target_of(device).hopper


def _triton_obstacle(job: Job) -> str | None:
    if not has_triton():
        return "needs the triton package"
    if job.device.type != "cuda" and not interpreting():
        return f"needs tensors on a GPU, not on {job.device.type}, or else TRITON_INTERPRET=1"
    if target_of(job.device).nvidia and target_of(job.device).capability < (8, 0):
        return "needs compute capability 8.0 or later"
    if job.dtype == torch.float64:
        return "does not take float64"
    if job.dtype == torch.bfloat16 and interpreting():
        return "computes bfloat16 wrongly in Triton's interpreter"
    if max(job.head_dims) > _WIDEST_HEAD:
        return f"takes head dims up to {_WIDEST_HEAD}, not {job.head_dims}"
    if max(job.head_dims) > _ALWAYS_FITS and not _has_room(job):
        return f"needs more shared memory than this GPU has for head dims of {job.head_dims} in {job.dtype}"
    return None


def _has_room(job: Job) -> bool:
    from flexattn.templates.triton import tiles  # a backend is imported only once it is wanted

    return tiles.has_room(target_of(job.device), job.dtype.itemsize, job.head_dims)


def _hopper_obstacle(job: Job) -> str | None:
    if not has_triton():
        return "needs the triton package"
    if not _is_hopper(job.device):
        return "needs tensors on a GPU of compute capability 9.0, such as an H100"
    if job.environment.packaged:
        return "cannot be compiled into an AOTInductor package"
    if job.shared:
        return _triton_obstacle(job)
    if job.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 and float16, not {job.dtype}"
    if any(dim > 256 or dim % 8 for dim in job.head_dims):
        return f"takes head dims that are multiples of 8 up to 256, not {job.head_dims}"
    return _triton_obstacle(job)
