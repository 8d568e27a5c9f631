"""The Hopper forward. Each block stays resident: its producer warp draws work items and feeds the consumer groups."""

from flexattn.templates.common.context import has_dropout, has_states
from flexattn.templates.common.dropout import with_gain
from flexattn.templates.common.pages import head_scale
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    entry_at,
    first_statistic,
    item_count,
    locate,
    query_rows,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    FETCH,
    GAIN,
    SCORE,
    Statistics,
    down,
    finish_rows,
    pair_states,
    row_maximum,
    steady_terms,
)
from flexattn.templates.common.windows import Window, is_outside
from flexattn.templates.hopper.drawing import announced
from flexattn.templates.hopper.feeding import (
    OwnInputs,
    new_shared,
    own_place,
    producer,
    release_queries,
    send_result,
)
from flexattn.templates.hopper.gathering import GATHERING_WARPS, converts, is_gathered, worker_registers
from flexattn.templates.hopper.invariant import attend_by_chunks
from flexattn.templates.hopper.products import (
    accumulator_layout,
    await_sum,
    start_adding,
    start_product,
    used_columns,
)
from flexattn.templates.hopper.ring import (
    GROUP_ROWS,
    NARROW_VALUES,
    PRODUCER_REGISTERS,
    TRIO_REGISTERS,
    height_of,
    let_pass,
    matrix,
    release,
    take,
)
from flexattn.templates.hopper.softmax import row_sums, scale_result, unpacked
from flexattn.templates.hopper.visiting import (
    EARLIER,
    V_SCALES,
    OwnQueries,
    first_visit,
    hold,
    is_packed,
    named_barrier,
    of_cache,
    visit,
)
from flexattn.triton_private import gl, gluon, tma_store_wait


@gluon.jit
def hopper_forward(
    query, key, value, out, stats, drawn, sizes, walk, work_list, items, window, context, pages, extras,
    GROUPS: gl.constexpr, TILE_KV: gl.constexpr, KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr,
    LIGHT: gl.constexpr, MODS,
):  # fmt: skip
    """With `pages`, the keys and values are as `gathering` takes them. `visiting` describes the `extras`."""
    # A mod, a look-up of states or dropout wants the registers that a wide tile of scores leaves. So may a producer.
    HAS_MOD: gl.constexpr = MODS[SCORE] is not None or MODS[FETCH] is not None
    GATHERS: gl.constexpr = is_gathered(key)
    IN_CHUNKS: gl.constexpr = is_given(extras[EARLIER])
    TIGHT: gl.constexpr = converts(key, value) or (GATHERS and IN_CHUNKS)
    FEW_REGISTERS: gl.constexpr = HAS_MOD or has_states(context) or has_dropout(context) or TIGHT
    ROOMY: gl.constexpr = LIGHT and not TIGHT
    own, stats = OwnInputs(query), Statistics(*stats)
    sizes, schedule = Sizes(*sizes), Schedule(Walk(*walk), work_list, Items(*items), window)
    Q_STAGES: gl.constexpr = query_stages(GROUPS, TILE_KV, FEW_REGISTERS)
    shared = new_shared(
        own, key, value, out, GROUPS, Q_STAGES, (TILE_KV, KEY_DIM, VALUE_DIM) if is_given(pages) else None
    )
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consumer, (shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, ROOMY, 0)),
                (producer, (shared, own, key, value, drawn, sizes, schedule, context)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (consumer, (shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, ROOMY, 0)),
                (consumer, (shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, ROOMY, 1)),
                (producer, (shared, own, key, value, drawn, sizes, schedule, context, pages, IN_CHUNKS)),
            ],
            [4, GATHERING_WARPS if GATHERS else 1],
            worker_registers(key, value),
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, ROOMY, 0)),
                (consumer, (shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, ROOMY, 1)),
                (consumer, (shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, ROOMY, 2)),
                (producer, (shared, own, key, value, drawn, sizes, schedule, context)),
            ],
            [4, 4, 1],
            [TRIO_REGISTERS, TRIO_REGISTERS, PRODUCER_REGISTERS],
        )


@gluon.constexpr_function
def query_stages(groups, tile_kv, few_registers):
    """The next item's queries should arrive early. Where no registers are left for this one's, they get a second stage.

    Groups that wait for them together go on in step, and then want the tensor cores at the same moments.
    """
    return 2 if tile_kv == 128 and (few_registers or groups == 3) else 1


@gluon.jit
def is_hidden(entry, first_row, site, window, context, TILE_KV: gl.constexpr):
    """From a whole group, whose rows are in one block, as are the tile's keys."""
    if has_states(context):
        return pair_states(first_row, (entry >> 1) * TILE_KV, site, context) == 0
    elif is_given(window):
        top, left = first_row + site.shift, (entry >> 1) * TILE_KV
        return (first_row >= site.q_len) | is_outside(
            Window(*window), top, top + GROUP_ROWS - 1, left, left + TILE_KV - 1
        )
    else:
        return first_row >= site.q_len


@gluon.jit
def skip_hidden(shared, step, visits, count, first_row, site, window, context, GROUP: gl.constexpr):
    """A tall tile straddles blocks, or overhangs far. Returns how many leading entries the group has let pass."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    position = 0
    while (position < count - 1) & is_hidden(entry_at(visits, position), first_row, site, window, context, TILE_KV):
        let_pass(shared.k, step + position)
        let_pass(shared.v, step + position)
        named_barrier(shared, "sync", GROUP)
        named_barrier(shared, "arrive", GROUP + 1)
        position += 1
    return position


@gluon.jit
def consumer(
    shared, out, stats, sizes, schedule, context, extras, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, LIGHT: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    if is_given(extras[EARLIER]):
        attend_by_chunks(shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, GROUP)
    else:
        attend(shared, out, stats, sizes, schedule, context, extras, MODS, KEY_DIM, VALUE_DIM, LIGHT, GROUP)
    tma_store_wait(0)


@gluon.jit
def attend(
    shared, out, stats, sizes, schedule, context, extras, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, LIGHT: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """`LIGHT` says that the score_mod leaves registers for the queries."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    GROUPS: gl.constexpr = shared.results.shape[0]
    Q_STAGES: gl.constexpr = shared.q.full.shape[0]
    HELD: gl.constexpr = Q_STAGES == 1 and VALUE_DIM <= NARROW_VALUES
    # What only the mask needs is free again in the loop that has none.
    HELD_LATER: gl.constexpr = GROUPS == 2 and Q_STAGES == 2 and LIGHT and not has_dropout(context)
    if GROUP == 2:
        named_barrier(shared, "arrive", 0)
    turn = 0
    step = 0
    number = announced(shared.q, shared.notices, turn)
    while number < item_count(schedule):
        queries = used_columns(matrix(shared.q.tiles, own_place(shared, turn, GROUP)), KEY_DIM)
        if HELD:
            queries = hold(queries, shared, turn)
        if GROUPS < 3:
            product = start_product(queries, take(shared.k, step))
        item = locate(schedule, sizes, number, False)
        b, h, row_tile = item.b, item.h, item.row_tile
        visits, masked_count, count = visits_of(schedule, sizes, item, b, h, GROUPS * GROUP_ROWS, TILE_KV, False)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        first_row, start = (row_tile * GROUPS + GROUP) * GROUP_ROWS, 0
        if GROUPS == 3:
            start = skip_hidden(shared, step, visits, count, first_row, site, schedule.window, context, GROUP)
            product = start_product(queries, take(shared.k, step + start))
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, accumulator_layout(TILE_KV)))
        q = down(first_row, rows)
        state_rows = first_row if GROUPS == 3 else q.whole  # see `is_hidden`
        own = OwnQueries(q, steady_terms(q, site, context, MODS, False), state_rows, *of_cache(extras, site, sizes))

        state = first_visit(
            product, step + start, entry_at(visits, start), shared, own, site, context, MODS, VALUE_DIM, False
        )
        start += 1
        if is_given(schedule.work_list) or is_given(schedule.window):
            state = visit(state, start, masked_count, visits, queries, shared, own, site, context, MODS, GROUP, True)
        if HELD_LATER:
            queries = hold(queries, shared, turn)
        first_plain = gl.maximum(masked_count, start)
        state = visit(state, first_plain, count, visits, queries, shared, own, site, context, MODS, GROUP, False)
        step, words, result, running, sums = state
        weights = unpacked(words, out.dtype, result[0].shape[1])
        if not (HELD or HELD_LATER):
            release_queries(shared, turn)

        pending = start_adding(result, weights, take(shared.v, step))
        first, row_sum = first_statistic(sizes, q_rows, is_packed(out)), row_sums(sums, TILE_KV)
        maximum, factor = row_maximum(running, row_sum, own.terms[GAIN], MODS)
        factor *= with_gain(finish_rows(stats, first, first_row + rows, maximum, row_sum * factor, site), context)
        factor *= head_scale(extras[V_SCALES], h // sizes.group)
        result = await_sum(pending, weights, 0)
        release(shared.v, step)
        send_result(shared, out, scale_result(result, factor), q_rows, first_row, turn, GROUP)
        step += 1
        turn += 1
        number = announced(shared.q, shared.notices, turn)
