"""The Numba reducer's inner loops, as explicit vector code. Plain loops take twice as long.

The functions here don't compute: they write LLVM's instructions, once, as the kernel is compiled.
Each loop scans at most `fingerprint.BLOCK` cells, `GROUP` at a time. It gives their minimum,
maximum, zeros, sum, sum of squares, sum of magnitudes and hash. A NaN or an infinity shows in the
sums.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import float64, int64, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from .fingerprint import BLOCK

GROUP = 32 if binding.get_host_cpu_features().get("avx512bw") else 16
"""The cells of one turn of a loop: two registers of float32, or one of bfloat16."""
_REGISTER_BYTES = 2 * GROUP
_CACHE_LINE_BYTES = 64
_PREFETCH_BYTES = 3072
_KEY_BYTES = 4

_F32, _F64 = ir.FloatType(), ir.DoubleType()
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))

# One register of each
_FLOATS = ir.VectorType(_F32, _REGISTER_BYTES // 4)
_DOUBLES = ir.VectorType(_F64, _REGISTER_BYTES // 8)
_HALVES = ir.VectorType(_I16, _REGISTER_BYTES // 2)
_WORDS = ir.VectorType(_I32, _REGISTER_BYTES // 4)
_LONGS = ir.VectorType(_I64, _REGISTER_BYTES // 8)

_FUSE = ("contract",)
Combine = Callable[[Any, Any], Any]


def _all(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


class _Total:
    """A vector accumulator in the generated loop, and the way to reduce its lanes to one number."""

    def __init__(self, builder: Any, kind: Any, combine: Combine, start: float = 0) -> None:
        self._builder = builder
        self._combine = combine
        self._slot = cgutils.alloca_once_value(builder, _all(kind, start))

    def take(self, vector: Any) -> None:
        so_far = self._builder.load(self._slot)
        self._builder.store(self._combine(so_far, vector), self._slot)

    def fold(self) -> Any:
        """Combine the two halves of the lanes, until one lane is left."""
        builder = self._builder
        vector = builder.load(self._slot)
        if vector.type == _FLOATS:
            vector = builder.fpext(vector, ir.VectorType(_F64, _FLOATS.count))
        while half := vector.type.count // 2:
            vector = self._combine(self._lanes(vector, 0, half), self._lanes(vector, half, half))
        return builder.extract_element(vector, _I32(0))

    def _lanes(self, vector: Any, first: int, count: int) -> Any:
        mask = ir.Constant(ir.VectorType(_I32, count), list(range(first, first + count)))
        return self._builder.shuffle_vector(vector, vector, mask)


class _Code:
    """Emits the LLVM instructions that the float32 loop and the bfloat16 loop share."""

    def __init__(self, builder: Any, keys: Any, hashed: bool) -> None:
        self.builder = builder
        self._keys = keys
        self._hashed = hashed
        self.digest = _Total(builder, _LONGS, builder.add)

    def load(self, kind: Any, base: Any, offset: Any, more: int = 0) -> Any:
        address = self.builder.add(self.builder.add(base, offset), _I64(more))
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def prefetch(self, base: Any, offset: Any) -> None:
        """Prefetch ahead, since the CPU's prefetcher stops at each page. Overshoot is harmless."""
        builder = self.builder
        pointer = _I8.as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        ahead = builder.add(builder.add(base, offset), _I64(_PREFETCH_BYTES))
        for_reading, into_all_caches, as_data = _I32(0), _I32(3), _I32(1)
        builder.call(
            function, [builder.inttoptr(ahead, pointer), for_reading, into_all_caches, as_data]
        )

    def add(self, a: Any, b: Any) -> Any:
        return self.builder.fadd(a, b, flags=_FUSE)

    def square(self, a: Any) -> Any:
        return self.builder.fmul(a, a, flags=_FUSE)

    def chooser(self, compare: Callable[..., Any], sign: str) -> Combine:
        return lambda a, b: self.builder.select(compare(sign, a, b), a, b)

    def magnitude(self, floats: Any) -> Any:
        bits = self.builder.and_(self.builder.bitcast(floats, _WORDS), _all(_WORDS, 0x7FFFFFFF))
        return self.builder.bitcast(bits, _FLOATS)

    def hash(self, group: Any, *vectors: Any) -> None:
        """Add each word times its key. A product needs 64 bits, so even and odd words go apart."""
        if not self._hashed:
            return
        builder = self.builder
        low_half = _all(_LONGS, 0xFFFFFFFF)
        for index, vector in enumerate(vectors):
            pairs = builder.bitcast(vector, _LONGS)
            even = builder.and_(pairs, low_half)
            odd = builder.lshr(pairs, _all(_LONGS, 32))
            products = []
            for words, copy_of_keys in (even, 0), (odd, _KEY_BYTES * BLOCK):
                offset = builder.mul(group, _I64(_KEY_BYTES * GROUP))
                keys = self.load(_LONGS, self._keys, offset, _REGISTER_BYTES * index + copy_of_keys)
                products.append(builder.mul(words, builder.and_(keys, low_half)))
            self.digest.take(builder.add(*products))


def _float32(code: _Code, address: Any, groups: Any) -> list[Any]:
    """Emit the float32 loop. It sums in float64, so a mean near 0 is right and none overflows."""
    builder = code.builder
    lesser = code.chooser(builder.fcmp_ordered, "<")
    greater = code.chooser(builder.fcmp_ordered, ">")
    low = _Total(builder, _FLOATS, lesser, float("inf"))
    high = _Total(builder, _FLOATS, greater, float("-inf"))
    zeros = _Total(builder, _WORDS, builder.add)
    magnitudes = _Total(builder, _FLOATS, code.add)
    total = _Total(builder, _DOUBLES, code.add)
    squares = [_Total(builder, _DOUBLES, code.add) for _ in range(2)]  # two, to run side by side
    group_bytes = 4 * GROUP
    quarter = ir.VectorType(_F32, _DOUBLES.count)

    with cgutils.for_range(builder, groups) as loop:
        offset = builder.mul(loop.index, _I64(group_bytes))
        for line in range(0, group_bytes, _CACHE_LINE_BYTES):
            code.prefetch(address, builder.add(offset, _I64(line)))
        a = code.load(_FLOATS, address, offset)
        b = code.load(_FLOATS, address, offset, _REGISTER_BYTES)
        low.take(lesser(a, b))
        high.take(greater(a, b))
        magnitudes.take(code.add(code.magnitude(a), code.magnitude(b)))
        for floats in (a, b):
            is_zero = builder.fcmp_ordered("==", floats, _all(_FLOATS, 0))
            zeros.take(builder.zext(is_zero, _WORDS))
        wide = [
            builder.fpext(code.load(quarter, address, offset, at), _DOUBLES)
            for at in range(0, group_bytes, group_bytes // 4)
        ]
        total.take(code.add(code.add(*wide[:2]), code.add(*wide[2:])))
        for index, doubles in enumerate(wide):
            squares[index % 2].take(code.square(doubles))
        code.hash(loop.index, a, b)

    all_squares = code.add(squares[0].fold(), squares[1].fold())
    return [
        low.fold(),
        high.fold(),
        builder.zext(zeros.fold(), _I64),
        total.fold(),
        all_squares,
        magnitudes.fold(),
    ]


def _bfloat16(code: _Code, address: Any, groups: Any) -> list[Any]:
    """Emit the bfloat16 loop. It sums in float32, where a block's values add up almost exactly.

    The extremes are found on the bits. As signed integers the greatest is the highest value, and
    as unsigned ones it is the lowest negative value. If all values have one sign, the least as a
    signed integer is the other extreme: the one nearest to zero.
    """
    builder = code.builder
    least = _Total(builder, _HALVES, code.chooser(builder.icmp_signed, "<"), 0x7FFF)
    most = _Total(builder, _HALVES, code.chooser(builder.icmp_signed, ">"), -0x8000)
    most_unsigned = _Total(builder, _HALVES, code.chooser(builder.icmp_unsigned, ">"))
    zeros = _Total(builder, _HALVES, builder.add)
    total = _Total(builder, _FLOATS, code.add)
    magnitudes = _Total(builder, _FLOATS, code.add)
    squares = [_Total(builder, _FLOATS, code.add) for _ in range(2)]

    with cgutils.for_range(builder, groups) as loop:
        offset = builder.mul(loop.index, _I64(_REGISTER_BYTES))
        code.prefetch(address, offset)
        halves = code.load(_HALVES, address, offset)
        for extreme in (least, most, most_unsigned):
            extreme.take(halves)
        unsigned = builder.and_(halves, _all(_HALVES, 0x7FFF))
        is_zero = builder.icmp_signed("==", unsigned, _all(_HALVES, 0))
        zeros.take(builder.zext(is_zero, _HALVES))
        even, odd = _even_and_odd(builder, halves)
        total.take(code.add(even, odd))
        magnitudes.take(code.add(code.magnitude(even), code.magnitude(odd)))
        squares[0].take(code.square(even))
        squares[1].take(code.square(odd))
        code.hash(loop.index, even, odd)

    nearest_zero = least.fold()
    positive = most.fold()
    negative = most_unsigned.fold()
    low = builder.select(builder.icmp_signed("<", negative, _I16(0)), negative, nearest_zero)
    high = builder.select(builder.icmp_signed(">=", positive, _I16(0)), positive, nearest_zero)
    all_squares = code.add(squares[0].fold(), squares[1].fold())
    return [
        _as_double(builder, low),
        _as_double(builder, high),
        builder.zext(zeros.fold(), _I64),
        total.fold(),
        all_squares,
        magnitudes.fold(),
    ]


def _even_and_odd(builder: Any, halves: Any) -> tuple[Any, Any]:
    """A register of bfloat16 as two of float32. A bfloat16 is the upper half of a float32."""
    words = builder.bitcast(halves, _WORDS)
    even = builder.shl(words, _all(_WORDS, 16))
    odd = builder.and_(words, _all(_WORDS, -0x10000))
    return builder.bitcast(even, _FLOATS), builder.bitcast(odd, _FLOATS)


def _as_double(builder: Any, half: Any) -> Any:
    word = builder.shl(builder.zext(half, _I32), _I32(16))
    return builder.fpext(builder.bitcast(word, _F32), _F64)


@intrinsic
def scan(_: Any, address: Any, groups: Any, keys: Any, halves: Any, hashed: Any) -> Any:
    """Scan `groups` groups of cells. `keys` points to the keys, and then a copy shifted by one."""
    returned = types.Tuple([float64, float64, int64, float64, float64, float64, uint64])

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Writes four loops, so that none has a branch: each kind, with and without the hash."""
        address, groups, keys, halves, hashed = arguments
        result = cgutils.alloca_once(builder, context.get_value_type(returned))

        def write(loop: Callable[..., list[Any]], with_hash: bool) -> None:
            code = _Code(builder, keys, with_hash)
            parts = [*loop(code, address, groups), code.digest.fold()]
            builder.store(context.make_tuple(builder, returned, parts), result)

        def write_both(loop: Callable[..., list[Any]]) -> None:
            _branch(builder, hashed, lambda: write(loop, True), lambda: write(loop, False))

        _branch(builder, halves, lambda: write_both(_bfloat16), lambda: write_both(_float32))
        return builder.load(result)

    return returned(int64, int64, int64, types.boolean, types.boolean), build


def _branch(
    builder: Any, condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]
) -> None:
    with builder.if_else(condition) as (then, otherwise):
        with then:
            if_true()
        with otherwise:
            if_false()
