"""What `compare` returns."""

import dataclasses
import importlib.util
from typing import Any, NamedTuple


class Errors(NamedTuple):
    """Relative RMS errors against float64. A gradient's is None where there is no backward."""

    out: float
    dq: float | None = None
    dk: float | None = None
    dv: float | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Print it, or let a notebook show it."""

    title: str
    errors: dict[str, Errors]  # by the implementation's name
    skipped: dict[str, str]  # why each of the others could not run

    def __repr__(self) -> str:
        width = max(map(len, [*self.errors, *self.skipped]))
        rows = [f"{name:{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in self._cells()]
        return "\n".join([self.title, *rows, *(f"{name:{width}}  {why}" for name, why in self.skipped.items())])

    def _repr_markdown_(self) -> str:
        head, *rows = (f"| {' | '.join(cells)} |" for cells in self._cells())
        skipped = [f"- {name} {why}" for name, why in self.skipped.items()]
        return "\n".join([self.title, "", head, "|---" * 5 + "|", *rows, "", *skipped])

    def _cells(self) -> list[list[str]]:
        rows = [[name, *("-" if x is None else f"{x:.2e}" for x in errors)] for name, errors in self.errors.items()]
        return [["", *Errors._fields], *rows]

    def plot(self, ax: Any = None) -> Any:
        """Draw a bar for each error, on new matplotlib axes or on `ax`, and return the axes."""
        if not importlib.util.find_spec("matplotlib"):
            raise ModuleNotFoundError("Comparison.plot needs matplotlib: pip install 'flexattn[plot]'")
        from matplotlib import pyplot

        ax = ax or pyplot.subplots(figsize=(8, 4), layout="constrained")[1]
        width = 0.8 / len(self.errors)
        for place, (name, errors) in enumerate(self.errors.items()):
            heights = [error for error in errors if error is not None]
            ax.bar([n - 0.4 + width * (place + 0.5) for n in range(len(heights))], heights, width, label=name)
        ax.set_xticks(range(len(Errors._fields)), Errors._fields)
        ax.set_ylabel("relative RMS error against float64")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax
