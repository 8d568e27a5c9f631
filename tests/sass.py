"""Reads a kernel's machine code for register spills inside the loops that feed the tensor cores."""

import re
import subprocess
import tempfile

import networkx
import triton

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.MULTILINE)
_NEVER_FALLS_THROUGH = re.compile(r"(BRA(\.U)? `|BRX|EXIT|RET)")


def disassemble(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True)


def control_flow(listing):
    """The instructions, and a graph of which can follow which."""
    instructions, labels = [], {}
    for label, instruction in _LINE.findall(listing):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)
    graph = networkx.DiGraph()
    for at, instruction in enumerate(instructions):
        if not _NEVER_FALLS_THROUGH.match(instruction):
            graph.add_edge(at, at + 1)
        if re.search(r"\bBR[AX]", instruction):
            graph.add_edges_from((at, labels[label]) for label in re.findall(r"\.L_x_\d+", instruction))
    return instructions, graph


def innermost_loops(graph, wanted):
    """The smallest loops that hold one of the `wanted` instructions.

    Addresses alone would mislead: ptxas moves each barrier's retry to the kernel's end, from where it jumps back.
    """
    for loop in networkx.strongly_connected_components(graph):
        if len(loop) > 1 and loop & wanted:
            entries = {at for at in loop if not loop.issuperset(graph.predecessors(at))} or {min(loop)}
            yield from list(innermost_loops(graph.subgraph(loop - entries).copy(), wanted)) or [loop]


def spills_in_inner_loops(listing):
    """For each innermost loop with a wgmma, in the order of the code, its loads and stores of local memory."""
    instructions, graph = control_flow(listing)
    products = {at for at, instruction in enumerate(instructions) if "HGMMA" in instruction}
    spills = {at for at, instruction in enumerate(instructions) if re.search(r"\b(LDL|STL)\b", instruction)}
    return [len(loop & spills) for loop in sorted(innermost_loops(graph, products), key=min)]
