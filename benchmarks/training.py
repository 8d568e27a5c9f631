"""The example's GPT on flexattn and on PyTorch's flex: `python -m benchmarks.training`. It needs a GPU."""

import functools
import statistics
from pathlib import Path
from types import SimpleNamespace

import torch
from matplotlib.figure import Figure
from torch.nn.attention import flex_attention as pytorch_flex

import flexattn
from examples.train_gpt import GPT, SIZES, train

STEPS = 100
CURVES = Path("build/training.png")

#: With a relative bias, its default of three stages does not fit in shared memory.
PYTORCH = SimpleNamespace(
    create_block_mask=pytorch_flex.create_block_mask,
    flex_attention=functools.partial(pytorch_flex.flex_attention, kernel_options={"num_stages": 2}),
)


def main(device: str = "cuda") -> None:
    """Both start from the same weights and see the same batches. Mask building is compiled with the step, and timed."""
    figure, rows = Figure((6, 4), layout="constrained"), []
    ax = figure.subplots()
    for name, library in (("flexattn", flexattn), ("PyTorch's flex", PYTORCH)):
        torch.compiler.reset()  # Dynamo puts no guard on a module that is an argument, and would reuse its graph
        torch.manual_seed(0)
        losses, seconds = train(GPT(SIZES[device]).to(device), STEPS, device, library)
        ax.plot(losses, "-" if library is flexattn else "--", label=name)  # the curves coincide
        rows.append(f"| {name} | {1e3 * statistics.median(seconds):.2f} | {statistics.mean(losses[-20:]):.3f} |")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    CURVES.parent.mkdir(exist_ok=True)
    figure.savefig(CURVES)
    print(f"{torch.cuda.get_device_name()}: {SIZES[device]}, {STEPS} steps; the loss curves are in {CURVES}\n")
    print("| Attention | Median step, ms | Loss of the last 20 steps |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
