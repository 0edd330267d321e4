"""Triton helpers that the kernels share. Offsets are int64 throughout: tensors pass 2^31 elements."""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.settings import setting

# Triton's own `cdiv` and `next_power_of_2` take the host twenty times as long as these.


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def channel_tile(channels: int, limit: int) -> int:
    """A power of two, from `tl.dot`'s minimum of 16 up to `limit`."""
    return min(limit, max(16, power_of_two(channels)))


def run(kernel: triton.JITFunction, family: str, programs: int, *arguments: Any, **options: Any) -> None:
    """Launch on a one-dimensional grid, because axes 1 and 2 stop at 65,535.

    Most loops here run once, so pipelining would only cost shared memory.
    """
    warps = setting(family, arguments[0]).warps
    kernel[(programs,)](*arguments, num_warps=warps, num_stages=1, enable_fp_fusion=True, **options)


@triton.jit
def locate(tiles: Block, chunks: Block) -> tuple[Block, Block, Block]:
    """Split the program id into (matrix, tile of rows, chunk of channels)."""
    program = tl.program_id(0)
    return (program // chunks // tiles).to(tl.int64), program // chunks % tiles, program % chunks


@triton.jit
def clip_length(lengths: Block, clip: Block, steps: Block) -> Block:
    """A clip's valid steps, kept within 0..T so that a wrong length cannot lead outside the tensor."""
    length = steps
    if lengths is not None:
        length = tl.maximum(tl.minimum(tl.load(lengths + clip), steps), 0).to(tl.int32)
    return length


@triton.jit
def load_rows(matrix: Block, rows: Block, wanted: Block, columns: Block, C: constexpr) -> Block:
    """Read rows x columns of a dense matrix with C columns, with 0 outside it and in unwanted rows."""
    inside = wanted[:, None] & (columns < C)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * C + columns[None, :], mask=inside, other=0.0)


@triton.jit
def store_rows(matrix: Block, rows: Block, wanted: Block, columns: Block, C: constexpr, tile: Block) -> None:
    inside = wanted[:, None] & (columns < C)[None, :]
    pointers = matrix + rows.to(tl.int64)[:, None] * C + columns[None, :]
    tl.store(pointers, tile.to(matrix.dtype.element_ty), mask=inside)


@triton.jit
def load_tile(matrix: Block, rows: Block, row_count: Block, columns: Block, C: constexpr) -> Block:
    return load_rows(matrix, rows, rows < row_count, columns, C)


@triton.jit
def store_tile(
    matrix: Block, rows: Block, row_count: Block, columns: Block, C: constexpr, tile: Block
) -> None:
    store_rows(matrix, rows, rows < row_count, columns, C, tile)


@triton.jit
def load_vector(matrix: Block, row: Block, columns: Block, C: constexpr) -> Block:
    """One row, as [1, columns] in fp32."""
    return tl.load(matrix + row * C + columns[None, :], mask=columns[None, :] < C, other=0.0).to(tl.float32)


@triton.jit
def store_vector(matrix: Block, row: Block, columns: Block, C: constexpr, vector: Block) -> None:
    tl.store(matrix + row * C + columns, vector.to(matrix.dtype.element_ty), mask=columns < C)
