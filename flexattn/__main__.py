"""The demo: masked, biased attention, forward and backward, on each backend that this machine has."""

import statistics
import time
import warnings
from collections.abc import Callable

import torch

import flexattn
from flexattn.runtime.options import BACKENDS

_HEADS, _DIM, _WINDOW = 4, 64, 512


def _seconds(action: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype, length = (torch.bfloat16, 4096) if device == "cuda" else (torch.float32, 1024)
    torch.manual_seed(0)
    q, k, v, grad = (
        torch.randn(1, _HEADS, length, _DIM, dtype=dtype, device=device).requires_grad_() for _ in range(4)
    )
    table = torch.randn(_HEADS, _WINDOW, device=device, requires_grad=True)
    mask = flexattn.create_block_mask(lambda b, h, q, kv: (q >= kv) & (q - kv < _WINDOW), None, None, length, length)
    mask = mask.to(device)

    def step(attention: Callable[..., torch.Tensor], **options: object) -> list[torch.Tensor]:
        out = attention(q, k, v, lambda s, b, h, q, kv: s + table[h, q - kv], mask, **options)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v, table), grad.detach().to(out.dtype))]

    print(f"A causal window of {_WINDOW} with a learnable relative bias: {tuple(q.shape)}, {dtype}, on {device}.")
    print("Relative error against the float64 reference, and the time of forward plus backward:\n")
    print(f"{'backend':8}" + "".join(f"{name:>9}" for name in ("out", "dq", "dk", "dv", "dbias", "ms")))
    truth = step(flexattn.reference.flex_attention)
    warnings.simplefilter("ignore", flexattn.PerformanceWarning)
    for backend in BACKENDS[1:]:
        options = {"BACKEND": backend}
        try:
            flexattn.explain(q, k, v, kernel_options=options)
        except ValueError as refusal:
            print(f"{backend:8} {str(refusal).partition('which ')[2]}")
            continue
        results = step(flexattn.flex_attention, kernel_options=options)
        errors = [float((got - want).norm() / want.norm()) for got, want in zip(results, truth, strict=True)]
        seconds = _seconds(lambda options=options: step(flexattn.flex_attention, kernel_options=options), device)  # type: ignore[misc]
        print(f"{backend:8}" + "".join(f"{error:9.1e}" for error in errors) + f"{1e3 * seconds:9.2f}")


if __name__ == "__main__":
    main()
