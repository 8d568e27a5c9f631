"""Prints flexattn's error beside FlashAttention-2's: `python -m benchmarks.accuracy`. It needs a GPU."""

import itertools
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexattn
from benchmarks.cases import causal

SHAPE = (2, 4, 2048)
SCALES = (0.1, 1, 4, 16)


def error_ratios(
    backend: str, dtype: torch.dtype, is_causal: bool, scale: float, dim: int = 128, deterministic: bool = False
) -> list[float]:
    """The RMS error of out, dq, dk and dv against float64, over that of SDPA's flash backend. q and k are scaled."""
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(*SHAPE, dim, device="cuda").mul(factor).to(dtype) for factor in (scale, scale, 1, 1))
    mask_mod = causal if is_causal else None

    def results(attention: object, dtype: torch.dtype) -> list[torch.Tensor]:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (q, k, v)]
        out = attention(*inputs)  # type: ignore[operator]
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(dtype))]

    truth = results(lambda *qkv: flexattn.reference.flex_attention(*qkv, mask_mod=mask_mod), torch.float64)
    options = {"kernel_options": {"BACKEND": backend}, "deterministic": deterministic}
    ours = results(lambda *qkv: flexattn.flex_attention(*qkv, mask_mod=mask_mod, **options), dtype)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = results(
            lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=is_causal), dtype
        )
    return [float((a - exact).norm() / (b - exact).norm()) for a, b, exact in zip(ours, theirs, truth, strict=True)]


def main() -> None:
    warnings.simplefilter("ignore", flexattn.PerformanceWarning)
    print(f"{torch.cuda.get_device_name()}: the worst ratio over causal or not, D of 64 and 128, and scales {SCALES}\n")
    print(f"| Backend | dtype | out | dq | dk | dv |\n{'|---' * 6}|")
    backends = ("HOPPER", "TRITON") if torch.cuda.get_device_capability() == (9, 0) else ("TRITON",)
    for backend, dtype in itertools.product(backends, (torch.bfloat16, torch.float16)):
        ratios = [error_ratios(backend, dtype, *rest) for rest in itertools.product((False, True), SCALES, (64, 128))]
        worst = (f"{max(column):.3f}" for column in zip(*ratios, strict=True))
        print(f"| {backend} | {str(dtype).removeprefix('torch.')} | {' | '.join(worst)} |", flush=True)


if __name__ == "__main__":
    main()
