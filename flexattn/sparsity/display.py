"""A mask's blocks as text, and as a picture."""

import importlib.util
import io
import itertools
from collections.abc import Callable
from typing import Any

import torch

from flexattn.sparsity.states import FULL, HIDDEN, PARTIAL, count_blocks

_COLOURS = {"hidden": "#f2f2f2", "partial": "#f0a848", "full": "#2a5f9e"}  # in the order of the states

#: The most cells along a side of a picture
_CELLS = 512


def draw(listed: torch.Tensor, grid_size: int | tuple[int, int], limit: int) -> str:
    """`listed` is (..., query blocks, key blocks). A cell is solid if all its blocks are listed, and light if some."""
    most = (grid_size, grid_size) if isinstance(grid_size, int) else grid_size
    steps = [1 if n == -1 else max(1, count_blocks(size, n)) for size, n in zip(listed.shape[-2:], most, strict=True)]
    places = list(itertools.product(*map(range, listed.shape[:-2])))
    pictures = []
    for place in places[: limit if limit >= 0 else None]:
        rows = (band.split(steps[1], dim=1) for band in listed[place].cpu().split(steps[0]))
        lines = ("".join("██" if cell.all() else "░░" if cell.any() else "  " for cell in row) for row in rows)
        pictures.append("\n".join([str(place), *lines, ""]))
    if len(pictures) < len(places):
        pictures.append(f"... and {len(places) - len(pictures)} more: raise `limit`, or index the mask")
    return "\n".join(pictures)


def plot(states: torch.Tensor, size: tuple[int, int], lengths: tuple[int, int], ax: Any) -> Any:
    """`states` is (query blocks, key blocks). A cell that stands for several blocks is partial unless they agree."""
    if not importlib.util.find_spec("matplotlib"):
        raise ModuleNotFoundError("BlockMask.plot needs matplotlib: pip install 'flexattn[plot]'")
    from matplotlib import colors, patches, pyplot

    steps = [count_blocks(count, _CELLS) for count in states.shape]
    highest, negated_lowest = (
        torch.nn.functional.max_pool2d(states[None].float() * sign, steps, ceil_mode=True)[0] for sign in (1, -1)
    )
    cells = torch.where(highest == -negated_lowest, highest, PARTIAL).cpu()
    height, width = (count * step * block for count, step, block in zip(cells.shape, steps, size, strict=True))
    ax = ax or pyplot.subplots(layout="constrained")[1]
    palette = colors.ListedColormap(list(_COLOURS.values()))
    ax.imshow(cells.tolist(), palette, vmin=HIDDEN, vmax=FULL, extent=(0, width, height, 0), interpolation="nearest")
    ax.set(xlabel="key", ylabel="query", xlim=(0, lengths[1]), ylim=(lengths[0], 0), aspect="auto")
    keys = [patches.Patch(facecolor=colour, edgecolor="grey", label=name) for name, colour in _COLOURS.items()]
    ax.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def png(draw_on: Callable[[Any], object]) -> bytes | None:
    """On a figure that pyplot does not know of, and so will not show a second time."""
    if not importlib.util.find_spec("matplotlib"):
        return None
    from matplotlib.figure import Figure

    figure, file = Figure((4.5, 4.5), layout="constrained"), io.BytesIO()
    draw_on(figure.subplots())
    figure.savefig(file, format="png")
    return file.getvalue()
