"""`create_block_mask`, `create_varlen_block_mask`, `create_mask`, and ways to combine mask mods."""

from collections.abc import Callable
from typing import Any

import torch

from flexattn.api import checks
from flexattn.sparsity import offsets
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.block_mask import BlockMask
from flexattn.sparsity.builds import UNSETTLED, Builds, Origin
from flexattn.sparsity.sizes import as_pair, as_size
from flexattn.sparsity.varlen_mask import VarlenBlockMask
from flexattn.tracing.higher_order_op import MaskBody, run_mods
from flexattn.tracing.user_mods import accepts

Device = torch.device | str | int | None


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
    *,
    align: str = "top_left",
) -> BlockMask:
    """Find the blocks that `mask_mod(b, h, q_idx, kv_idx)` hides, shows in part, or shows whole.

    The mask goes on meaning its mod: if a tensor or a number that the mod reads changes, the blocks are built again.

    Args:
        mask_mod: True where a pair is visible.
        B: The batch size, or None or 1 for any. A mod that reads `b` then has its blocks built by the call.
        H: The number of query heads, or None, likewise.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: By default the accelerator, if there is one.
        BLOCK_SIZE: The queries and keys in a block. Multiples of 128 are fastest.
        _compile: Ignored: the mod always runs fused or in tiles.
        separate_full_blocks: If false, full blocks are listed as partial.
        compute_dq_write_order: Ignored.
        dq_kv_order: Ignored.
        align: With "bottom_right" the mod sees `q_idx + KV_LEN - Q_LEN`.
    """
    checks.check_align(align)
    lengths = (as_size("Q_LEN", Q_LEN), as_size("KV_LEN", KV_LEN))
    shape = [1 if B is None else as_size("B", B), 1 if H is None else as_size("H", H), *lengths]
    block_size, open_dimensions = as_pair(BLOCK_SIZE), (B is None, H is None)
    grid = (shape, list(block_size), align == "bottom_right", list(open_dimensions), None, None)
    states, origin, builds = _block_states(mask_mod, _default_device() if device is None else device, *grid)
    mask = BlockMask._assemble(states, (), lengths, block_size, mask_mod, align or "top_left", open_dimensions)
    mask._separates_full = separate_full_blocks
    mask._set_states(mask._shown(states), origin, builds)
    return mask


def create_varlen_block_mask(
    mask_mod: MaskMod,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    total_q: int,
    total_k: int,
    H: int | None = None,
    *,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    align: str = "top_left",
) -> VarlenBlockMask:
    """`create_block_mask` for each sequence of a packed batch, on the offsets' device and without waiting for it.

    Args:
        mask_mod: True where a pair is visible. `b` is the sequence, and positions start at 0 in it.
        cu_seqlens_q: (sequences + 1,). Its differences are the numbers of queries, without any padding.
        cu_seqlens_k: Likewise, of keys.
        total_q: The rows of the packed query.
        total_k: The rows of the packed key.
        H: The number of query heads, or None for any. A mod that reads `h` then has its blocks built by the call.
        BLOCK_SIZE: The queries and keys in a block. Multiples of 128 are fastest.
        align: With "bottom_right" the mod sees `q_idx + kv_len - q_len`, with each sequence's own lengths.
    """
    checks.check_align(align)
    offsets.check_shapes(offsets.Offsets(cu_seqlens_q, cu_seqlens_k), None)
    shape = [1, 1 if H is None else as_size("H", H), as_size("total_q", total_q), as_size("total_k", total_k)]
    size, open_dimensions = as_pair(BLOCK_SIZE), (False, H is None)
    built_for = (cu_seqlens_q.clone(), cu_seqlens_k.clone())
    grid = (shape, list(size), align == "bottom_right", list(open_dimensions), *built_for)
    states, origin, builds = _block_states(mask_mod, cu_seqlens_q.device, *grid)
    settings = {"seq_lengths": shape[2:], "block_size": size, "align": align or "top_left", "open": open_dimensions}
    mask = VarlenBlockMask._from_parts([states, *built_for], settings, mask_mod)
    mask._set_states(states, origin, builds)
    return mask


def _block_states(mask_mod: MaskMod, device: Device, *settings: Any) -> tuple[torch.Tensor, Origin, Builds | None]:
    """`settings` are those of `agreement.own_states`, from the shape on."""
    anchor, body = torch.empty(0, dtype=torch.float32, device=device), MaskBody(mask_mod, None, UNSETTLED, *settings)
    if torch.compiler.is_compiling():
        return run_mods(body, anchor), UNSETTLED, None
    builds = body.builds = Builds()
    return run_mods(body, anchor), builds.origin, builds


@torch.compiler.assume_constant_result
def _default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def create_mask(
    mod_fn: Callable[..., torch.Tensor], B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Device = None
) -> torch.Tensor:
    """A bool for every pair, (B, H, Q_LEN, KV_LEN). For a `score_mod`: whether it keeps a score of 0 above -inf."""

    def keeps_score(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, kv_idx: torch.Tensor) -> torch.Tensor:
        return mod_fn(b.new_zeros((), dtype=torch.float32), b, h, q_idx, kv_idx) != -torch.inf

    is_score_mod = not _takes_four(mod_fn)
    pairs = create_block_mask(
        keeps_score if is_score_mod else mod_fn, 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN, device, 1
    )
    return pairs._tensors()[0] != 0


def _takes_four(mod: Callable[..., Any]) -> bool:
    return accepts(mod, 4) or not accepts(mod, 5)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """The `mask_mod` that shows what all of these show."""
    _check_callable(mask_mods)

    def and_mask(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, kv_idx: torch.Tensor) -> torch.Tensor:
        visible = b.new_ones((), dtype=torch.bool)
        for mask_mod in mask_mods:
            visible = visible & mask_mod(b, h, q_idx, kv_idx)
        return visible

    return and_mask


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """The `mask_mod` that shows what any of these shows."""
    _check_callable(mask_mods)

    def or_mask(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, kv_idx: torch.Tensor) -> torch.Tensor:
        visible = b.new_zeros((), dtype=torch.bool)
        for mask_mod in mask_mods:
            visible = visible | mask_mod(b, h, q_idx, kv_idx)
        return visible

    return or_mask


def _check_callable(mask_mods: tuple[MaskMod, ...]) -> None:
    for mask_mod in mask_mods:
        if not callable(mask_mod):
            raise TypeError(f"each mask_mod must be a function, not a {type(mask_mod).__name__}")
