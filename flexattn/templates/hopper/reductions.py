"""Sums a tile along its diagonals or its columns, within each warp's registers. See `common.reductions`.

A warp has 16 rows of a wgmma result. Lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of every eight.
"""

from flexattn.triton_private import gl, gluon


@gluon.jit
def split_each(matrices):
    halves = ()
    for number in gl.static_range(len(matrices)):
        halves += gl.split(matrices[number].reshape([128, 2, matrices[0].shape[1] // 2]).permute([0, 2, 1]))
    return halves


@gluon.jit
def registers_of(tile):
    """One value a thread each. Number 4j + 2r + e is from row g + 8r and column 8j + 2t + e."""
    EIGHTS: gl.constexpr = tile.shape[1] // 8
    parts = (tile.reshape([4, 2, 8, EIGHTS, 4, 2]).permute([0, 2, 4, 3, 1, 5]).reshape([128, 4 * EIGHTS]),)
    for _ in gl.static_range(6):
        if parts[0].shape[1] > 1:
            parts = split_each(parts)
    registers = ()
    for number in gl.static_range(len(parts)):
        registers += (parts[number].reshape([128]),)
    return registers


@gluon.jit
def from_lane(value, lane):
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [value, lane], gl.float32, False, 1
    )


@gluon.jit
def by_eights(registers, below, E: gl.constexpr):
    """Entry m is on one of the eight diagonals from 8m - 16. `below`: the thread's column is left of its row."""
    zero = gl.zeros_like(registers[0])
    result = ()
    previous = zero
    for j in gl.static_range(len(registers) // 4 + 1):
        if j == 0:
            pair = registers[2 + E]
        elif 4 * j == len(registers):
            pair = registers[4 * j - 4 + E]
        else:
            pair = registers[4 * j + 2 + E] + registers[4 * j - 4 + E]
        result += (gl.where(below, pair, previous),)
        previous = pair
    return result + (gl.where(below, zero, previous),)


@gluon.jit
def halved(entries, partner, takes_odd):
    """Two lanes that hold parts of the same sums add up: one takes the even entries of both, and the other the odd."""
    entries += (gl.zeros_like(entries[0]),)
    result = ()
    for m in gl.static_range(0, len(entries) - 1, 2):
        kept, sent = gl.where(takes_odd, entries[m + 1], entries[m]), gl.where(takes_odd, entries[m], entries[m + 1])
        result += (kept + from_lane(sent, partner),)
    return result


@gluon.jit
def add_diagonals(origin, values, place):
    """Leaves each lane a whole sum for every 32 diagonals, so each atomic addition is 32 adjacent floats."""
    registers = registers_of(values)
    lane = gl.arange(0, 128, registers[0].type.layout) & 31
    g = lane >> 2
    slant = 2 * (lane & 3) - g
    even, odd = by_eights(registers, slant < 0, 0), by_eights(registers, slant < -1, 1)
    entries = ()
    for m in gl.static_range(len(even)):  # the next row's odd columns are on this row's even diagonals
        entries += (even[m] + from_lane(odd[m], (lane + 4) & 31),)
    for BIT in gl.static_range(2, 6, 2):  # with the lane of that other row which is on the same diagonals
        entries = halved(entries, 4 * (g ^ BIT) + ((((slant & 7) + (g ^ BIT)) & 7) >> 1), (g & BIT) != 0)
    corner = registers_of(place.q_base - place.kv_base)[0] - slant
    pointers = origin + (corner + 8 * (g >> 1) + (slant & 7) - 16)
    for m in gl.static_range(len(entries)):
        gl.atomic_add(pointers + 32 * m, entries[m].to(origin.dtype.element_ty), sem="relaxed")


@gluon.jit
def add_columns(origin, values, place):
    """Leaves each lane a warp's sum for one of every 32 columns."""
    registers = registers_of(values)
    lane = gl.arange(0, 128, registers[0].type.layout) & 31
    entries = ()
    for m in gl.static_range(len(registers) // 2):
        entries += (registers[2 * m - m % 2] + registers[2 * m - m % 2 + 2],)
    for bit in gl.static_range(3):
        entries = halved(entries, lane ^ (4 << bit), (lane & (4 << bit)) != 0)
    pointers = origin + (registers_of(place.q_base + 0 * place.kv_base)[0] + (lane & 24) + (lane >> 2 & 1))
    for m in gl.static_range(len(entries)):
        gl.atomic_add(pointers + 32 * m, entries[m].to(origin.dtype.element_ty), sem="relaxed")
