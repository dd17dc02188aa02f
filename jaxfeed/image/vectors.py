"""LLVM intrinsics that transpose and weigh bytes, a vector at a time and by address.

They are written for no one CPU: LLVM splits the vectors to fit. Numba's disk cache does not notice
edits to this file, so after one, touch `kernels.py`.
"""

from typing import Any

from llvmlite import ir

from jaxfeed.rows.compiler import cgutils, intrinsic, types

TILE, LANES = 16, 32
PRECISION = 22  # the bits after the point in a weight, as in Pillow

_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)
_SUMS = ir.VectorType(_INT32, LANES)


def _pointer(builder: Any, address: Any, step: Any, count: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(step, count)), kind.as_pointer())


def _order(places: list[int]) -> Any:
    return ir.VectorType(_INT32, len(places))(places)


def _transpose_tile(typing: Any, target: Any, target_step: Any, source: Any, step: Any) -> Any:
    """Transposes TILE x TILE bytes. A step is the distance between two rows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, target_step, source, step = values
        kind, half = ir.VectorType(_BYTE, TILE), TILE // 2
        rows = [
            builder.load(_pointer(builder, source, step, step.type(n), kind), align=1)
            for n in range(TILE)
        ]
        zips = [_order([at + n // 2 + n % 2 * TILE for n in range(TILE)]) for at in (0, half)]
        for _ in range(4):  # each round rotates the 8 bits of a byte's row and column by one
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for n, row in enumerate(rows):
            builder.store(row, _pointer(builder, target, target_step, step.type(n), kind), align=1)

    return types.void(*[types.int64] * 4), emit


def _weigh(typing: Any, target: Any, source: Any, step: Any, weights: Any, count: Any) -> Any:
    """Writes LANES bytes: the rounded and clipped sum of `count` rows, each times its weight."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source, step, weights, count = values
        kind = ir.VectorType(_BYTE, LANES)
        total = cgutils.alloca_once(builder, _SUMS)
        builder.store(_SUMS([1 << PRECISION - 1] * LANES), total)
        with cgutils.for_range(builder, count) as loop:
            weight = builder.load(_pointer(builder, weights, step.type(4), loop.index, _INT32))
            first = builder.insert_element(_SUMS(None), weight, _INT32(0))
            spread = builder.shuffle_vector(first, first, _order([0] * LANES))
            row = builder.load(_pointer(builder, source, step, loop.index, kind), align=1)
            product = builder.mul(builder.zext(row, _SUMS), spread)
            builder.store(builder.add(builder.load(total), product), total)
        sums = builder.ashr(builder.load(total), _SUMS([PRECISION] * LANES))
        for comparison, bound in (("<", _SUMS([0] * LANES)), (">", _SUMS([255] * LANES))):
            sums = builder.select(builder.icmp_signed(comparison, sums, bound), bound, sums)
        builder.store(
            builder.trunc(sums, kind), builder.inttoptr(target, kind.as_pointer()), align=1
        )

    return types.void(*[types.int64] * 5), emit


transpose_tile: Any = intrinsic(_transpose_tile)
weigh: Any = intrinsic(_weigh)
