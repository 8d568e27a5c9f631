"""Launches the Hopper kernel for the forward's tangent. Wide heads and second derivatives take the portable ones."""

from flexattn.runtime.launcher import Template
from flexattn.templates import read_checks, row_passes, tabulation
from flexattn.templates.hopper import tiles as tiling
from flexattn.templates.hopper.backend import describe_keys, launch, schedule
from flexattn.templates.hopper.descriptors import describe
from flexattn.templates.hopper.tangent import hopper_tangent
from flexattn.templates.problem import Problem, Results, ResultTangents
from flexattn.templates.triton import tangents as portable

_TANGENT = Template(hopper_tangent, aligned=portable.DUALS, gluon=True)

backward = portable.backward


def forward(problem: Problem, results: Results, found: ResultTangents) -> None:
    tiles = tiling.for_tangent(problem)
    if tiles is None:
        return portable.forward(problem, results, found)
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results)
    work, stats = schedule(problem, mods, tiles), portable.statistics_of(problem, results, found)
    query, key, value = portable.input_tangents(problem, work)
    of_queries = {"query_tangent": query, "out": results.out, "out_tangent": found.out}
    given = {name: describe(tensor, tiling.NARROW, problem.is_packed) for name, tensor in of_queries.items()}
    given |= {"key_tangent": describe_keys(problem, tiles, key), "value_tangent": describe_keys(problem, tiles, value)}
    launch(_TANGENT, problem, work, tiles, **given, **stats, GROUPS=tiles.groups)
    row_passes.clear_padding(problem.steps, work.placement, [results.out, found.out], stats=stats["stats"])
    read_checks.after_forward(problem.steps, mods, results)
