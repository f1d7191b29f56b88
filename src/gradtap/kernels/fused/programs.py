"""The kernels, in Triton's language.

Each is given a *table* of int64 with a column for each of `count` tensors. Its rows are the tensor's first program, its
address, its number of elements, and then whatever else the kernel needs. A program looks up its own tensor there.
"""

import triton
import triton.language as tl

from gradtap.kernels import bins, positions

CHUNK = tl.constexpr(1 << 16)
"""The elements that one program reads."""

# One step of a program reads this many rows. They are added up within each thread, so it needs few accumulators.
DEPTH, LANES = tl.constexpr(4), tl.constexpr(1024)
STEP = tl.constexpr(DEPTH.value * LANES.value)

# A program of the sketch sums this many columns of one tile. With fewer rows at a time, one gradient leaves a GPU idle.
COLUMNS, ROWS = tl.constexpr(128), tl.constexpr(32)

FIGURES, CHUNKS = tl.constexpr(8), tl.constexpr(256)
"""The block that `fold` takes at a time."""

LOWEST, BINS, SLOTS = tl.constexpr(bins.LOWEST), tl.constexpr(bins.BINS), tl.constexpr(128)
GAMMA, FIRST, SECOND = (tl.constexpr(number % 2**64) for number in positions.SPLITMIX)
INFINITY, TINY = tl.constexpr(float("inf")), tl.constexpr(1e-30)

# Triton would compile again for a number that is 1 or a multiple of 16, and that variant would not have been checked.
kernel = triton.jit(do_not_specialize=["count"])


@triton.jit
def _owner(table, count):
    """The position of this program's tensor, and which of that tensor's programs it is."""
    program = tl.program_id(0)
    low, high = count * 0, count - 1
    while low < high:
        middle = (low + high + 1) // 2
        has_begun = tl.load(table + middle) <= program
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle - 1)
    return low, program - tl.load(table + low)


@triton.jit
def _chunk(table, count, dtype: tl.constexpr):
    """The owner, the chunk's place in it, a pointer to it, and its length."""
    owner, index = _owner(table, count)
    start = index * CHUNK
    pointer = tl.load(table + count + owner).to(tl.pointer_type(dtype)) + start
    return owner, start, pointer, tl.minimum(tl.load(table + 2 * count + owner) - start, CHUNK).to(tl.int32)


@triton.jit
def _is_aligned(pointer, length):
    """Whether the chunk can be read 16 bytes at a time, with no mask. A piece of a flat buffer may begin anywhere.

    Each answer takes a loop of its own. With both loads in one loop, Triton 3.6 shuffles the values and spills.
    """
    return (pointer.to(tl.int64) & 15 == 0) & (length % STEP == 0)


@triton.jit
def _offsets():
    return tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def _read(pointer, length, at, is_aligned: tl.constexpr):
    """One step's values, in at least fp32, with zeros beyond the chunk."""
    if is_aligned:
        values = tl.load(tl.multiple_of(pointer + at, 16) + _offsets())
    else:
        values = tl.load(pointer + at + _offsets(), mask=_offsets() < length - at, other=0.0)
    return _widened(values)


@triton.jit
def _widened(values):
    if values.dtype == tl.bfloat16:  # Triton's interpreter gets the least of these values wrong when it converts them.
        wide = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        wide = values.to(tl.float32)
    else:
        wide = values
    return wide


@triton.jit
def _zeros(dtype: tl.constexpr):
    """A sum for each lane, in the dtype of `_read`. A lane gets 64 values of a chunk, too few to lose digits."""
    return tl.full([LANES], 0, tl.float64 if dtype == tl.float64 else tl.float32)


@triton.jit
def _put(partial, row, value):
    tl.store(partial + row * tl.num_programs(0) + tl.program_id(0), value.to(tl.float64))


@triton.jit
def _sums_in_fp64(pointer, length):
    """Of the squares and of the values, and how many are not finite. Most GPUs are slow in fp64, so it is rare."""
    squared, total = tl.full([LANES], 0, tl.float64), tl.full([LANES], 0, tl.float64)
    finite = tl.full([LANES], 0, tl.int32)
    for at in range(0, length, LANES):
        places = at + tl.arange(0, LANES)
        wide = _widened(tl.load(pointer + places, mask=places < length, other=0.0)).to(tl.float64)
        squared += wide * wide
        total += wide
        finite += ((tl.abs(wide) < INFINITY) & (places < length)).to(tl.int32)
    return tl.sum(squared), tl.sum(total), length - tl.sum(finite)


@triton.jit
def _has_left_fp32(squares, length, is_nonzero):
    """Whether a chunk's squares have overflowed, or are so small that underflow may matter."""
    return ((squares < INFINITY) == 0) | ((squares < length * TINY) & is_nonzero)


@triton.jit
def _squares(pointer, length, dtype: tl.constexpr, is_aligned: tl.constexpr):
    squared, peak = _zeros(dtype), _zeros(dtype)
    for at in range(0, length, STEP):
        values = _read(pointer, length, at, is_aligned)
        squared += tl.sum(values * values, 0)
        peak = tl.maximum(peak, tl.max(tl.abs(values), 0))
    return tl.sum(squared.to(tl.float64)), tl.max(peak)


@kernel
def squares(table, count, partial, dtype: tl.constexpr):
    _, _, pointer, length = _chunk(table, count, dtype)
    if _is_aligned(pointer, length):
        squared, peak = _squares(pointer, length, dtype, True)
    else:
        squared, peak = _squares(pointer, length, dtype, False)
    if _has_left_fp32(squared, length, peak > 0):
        squared, _total, _nonfinite = _sums_in_fp64(pointer, length)
    _put(partial, 0, squared)


@triton.jit
def _moments(pointer, length, dtype: tl.constexpr, is_aligned: tl.constexpr):
    squared, total, nonzero = _zeros(dtype), _zeros(dtype), tl.full([LANES], 0, tl.float32)
    high, low = _zeros(dtype) - INFINITY, _zeros(dtype) + INFINITY
    for at in range(0, length, STEP):
        values = _read(pointer, length, at, is_aligned)
        squared += tl.sum(values * values, 0)
        total += tl.sum(values, 0)
        nonzero += tl.sum((values != 0).to(tl.float32), 0)
        if not is_aligned:
            values = tl.where(_offsets() < length - at, values, _widened(tl.load(pointer)))
        high, low = tl.maximum(high, tl.max(values, 0)), tl.minimum(low, tl.min(values, 0))
    return tl.sum(squared.to(tl.float64)), tl.sum(total.to(tl.float64)), tl.sum(nonzero), tl.max(high), tl.min(low)


@kernel
def moments(table, count, partial, dtype: tl.constexpr):
    _, _, pointer, length = _chunk(table, count, dtype)
    if _is_aligned(pointer, length):
        squared, total, nonzero, high, low = _moments(pointer, length, dtype, True)
    else:
        squared, total, nonzero, high, low = _moments(pointer, length, dtype, False)
    # Beside a large mean, the spread is a small difference of the two sums, and needs their fp64 digits.
    is_off_centre, nonfinite = total * total > squared * length / 4, length * 0
    if _has_left_fp32(squared, length, nonzero > 0) | is_off_centre:
        squared, total, nonfinite = _sums_in_fp64(pointer, length)
    _put(partial, 0, squared)
    _put(partial, 1, nonfinite)
    _put(partial, 2, total)
    _put(partial, 3, length - nonzero)
    _put(partial, 4, high)
    _put(partial, 5, -low)


@triton.jit
def _products(left, right, length, is_aligned: tl.constexpr):
    ab, aa, bb = tl.full([LANES], 0, tl.float64), tl.full([LANES], 0, tl.float64), tl.full([LANES], 0, tl.float64)
    for at in range(0, length, STEP):
        a, b = _read(left, length, at, is_aligned).to(tl.float64), _read(right, length, at, is_aligned).to(tl.float64)
        ab += tl.sum(a * b, 0)
        aa += tl.sum(a * a, 0)
        bb += tl.sum(b * b, 0)
    return tl.sum(ab), tl.sum(aa), tl.sum(bb)


@kernel
def products(table, count, partial, dtype: tl.constexpr, other_dtype: tl.constexpr):
    """The table's fourth row has the addresses of the other tensors."""
    owner, start, left, length = _chunk(table, count, dtype)
    right = tl.load(table + 3 * count + owner).to(tl.pointer_type(other_dtype)) + start
    if _is_aligned(left, length) & _is_aligned(right, length):
        ab, aa, bb = _products(left, right, length, True)
    else:
        ab, aa, bb = _products(left, right, length, False)
    _put(partial, 0, ab)
    _put(partial, 1, aa)
    _put(partial, 2, bb)


@triton.jit(do_not_specialize=["count", "programs", "sums", "maxima"])
def fold(table, count, partial, programs, figures, sums, maxima):
    """One tensor's figures from those of its chunks, always in one order: `sums` rows, and then `maxima` rows."""
    owner, rows = tl.program_id(0), tl.arange(0, FIGURES)
    chunks = ((tl.load(table + 2 * count + owner) + CHUNK - 1) // CHUNK).to(tl.int32)
    pointers = partial + rows[:, None] * programs + tl.load(table + owner)
    total, high = tl.full([FIGURES, CHUNKS], 0, tl.float64), tl.full([FIGURES, CHUNKS], -INFINITY, tl.float64)
    for at in range(0, chunks, CHUNKS):
        places = at + tl.arange(0, CHUNKS)[None, :]
        inside = (places < chunks) & (rows < sums + maxima)[:, None]
        values = tl.load(pointers + places, mask=inside, other=0.0)
        total += values
        high = tl.where(inside, tl.maximum(high, values), high)
    found = tl.where(rows < sums, tl.sum(total, 1), tl.max(high, 1))
    tl.store(figures + rows * count + owner, found, mask=rows < sums + maxima)


@kernel
def histograms(table, count, scales, counts, dtype: tl.constexpr):
    """Each tensor has one of `scales` in fp64, and SLOTS of `counts`."""
    owner, _, pointer, length = _chunk(table, count, dtype)
    scale = tl.load(scales + owner).to(tl.int64, bitcast=True)
    found = tl.full([SLOTS], 0, tl.int32)
    for at in range(0, length, STEP):
        values = _read(pointer, length, at, False)  # The counting takes far longer than the reading.
        size = tl.abs(values)
        # The difference of two numbers' bits begins with the exponent of their quotient, which is never rounded.
        power = ((size.to(tl.float64).to(tl.int64, bitcast=True) - scale) >> 52).to(tl.int32)
        slot = tl.minimum(tl.maximum(power - LOWEST + 1, 0), BINS - 1) + tl.where(values < 0, BINS, 0)
        slot = tl.where(size < INFINITY, tl.where(values == 0, 2 * BINS, slot), 2 * BINS + 1)
        slot = tl.where(at + _offsets() < length, slot, SLOTS - 1)
        found += tl.histogram(tl.reshape(slot, [STEP]), SLOTS)
    tl.atomic_add(counts + owner * SLOTS + tl.arange(0, SLOTS), found.to(tl.float64), mask=found > 0, sem="relaxed")


@triton.jit
def _random_word(position, key):
    """The same as `positions.random_word`."""
    word = position.to(tl.uint64) * GAMMA + key.to(tl.uint64)
    word = (word ^ (word >> 30)) * FIRST
    word = (word ^ (word >> 27)) * SECOND
    return word ^ (word >> 31)


@triton.jit(do_not_specialize=["count", "copies", "size", "height", "width", "stretches"])
def sketches(table, count, totals, copies, size, signs, counters, height, width, stretches, dtype: tl.constexpr):
    """The table goes on with each run's first position, key, row of `totals`, and the bits of its scale in fp64.

    Each row of `totals` has `copies` sketches, or all programs would queue at the same few counters.
    """
    owner, index = _owner(table, count)
    numel, start = tl.load(table + 2 * count + owner), tl.load(table + 3 * count + owner)
    bands, area = tl.cdiv(width, COLUMNS), height * width
    tile = start // area + index // bands
    # These count from the tile's first position, which may lie before the run.
    begin = tl.maximum(start - tile * area, 0).to(tl.int32)
    end = tl.minimum(start + numel - tile * area, area).to(tl.int32)
    pointer = tl.load(table + count + owner).to(tl.pointer_type(dtype)) + (tile * area - start)
    columns = (index % bands).to(tl.int32) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.full([COLUMNS], 0, tl.float64)
    for row in range(begin // width, tl.cdiv(end, width), ROWS):
        places = (row + tl.arange(0, ROWS))[:, None] * width + columns[None, :]
        inside = (places >= begin) & (places < end) & (columns < width)[None, :]
        values = _widened(tl.load(pointer + places, mask=inside, other=0.0))
        sums += tl.sum(tl.where(tl.load(signs + places, mask=inside, other=0) < 0, -values, values), 0).to(tl.float64)
    word = _random_word(tile, tl.load(table + 4 * count + owner))
    offset = ((word >> 1).to(tl.int64) % stretches).to(tl.int32)
    sums = tl.where((word & 1) == 1, sums, -sums) / tl.load(table + 6 * count + owner).to(tl.float64, bitcast=True)
    chosen = tl.load(counters + offset + columns, mask=columns < width, other=0)
    copy = tl.load(table + 5 * count + owner) * copies + tl.program_id(0) % copies
    tl.atomic_add(totals + copy * size + chosen, sums, mask=sums != 0, sem="relaxed")
