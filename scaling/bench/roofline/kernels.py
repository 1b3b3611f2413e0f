# mypy: disable-error-code="no-untyped-def"
"""The ladder's Triton kernels. Importing this needs Triton.

Shapes are compile-time constants, so that the compiler knows every stride and alignment.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

Call = Callable[[], object]

_ADD_BLOCK = 1024
_FUSED_ADD = {"enable_fp_fusion": True}  # Triton 3.9 warns that it will stop being the default


class Tile(NamedTuple):
    """The part of the product that one program computes, and how it is compiled."""

    rows: int
    columns: int
    depth: int  # of K, in each step
    warps: int
    stages: int  # steps that are loaded ahead, each with shared memory of its own

    def launch(self, kernel: triton.JITFunction, m: int, n: int, k: int, *data: object) -> Call:
        grid = (triton.cdiv(m, self.rows) * triton.cdiv(n, self.columns),)
        sizes = (m, n, k, self.rows, self.columns, self.depth)
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return partial(kernel[grid], *data, *sizes, **options, **_FUSED_ADD)


def add(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> Call:
    grid = (triton.cdiv(len(a), _ADD_BLOCK),)
    return partial(_add[grid], a, b, out, len(a), _ADD_BLOCK, **_FUSED_ADD)


def naive(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, tile: Tile) -> Call:
    """`right` is row-major, so that neighbouring threads read neighbouring elements."""
    return tile.launch(_naive, len(out), out.shape[1], len(right), left, right, out)


def tiled(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, tile: Tile) -> Call:
    data = left, right, out, *right.stride()
    return tile.launch(_tiled, len(out), out.shape[1], len(right), *data)


def with_tma(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, tile: Tile) -> Call:
    """`right` is column-major, and every row is a multiple of 16 bytes long."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # from Triton 3.4

    data = (
        TensorDescriptor.from_tensor(left, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(right.t(), [tile.columns, tile.depth]),
        TensorDescriptor.from_tensor(out, [tile.rows, tile.columns]),
    )
    return tile.launch(_with_tma, len(out), out.shape[1], len(right), *data)


@triton.jit
def _add(a, b, out, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < COUNT
    tl.store(out + at, tl.load(a + at, inside) + tl.load(b + at, inside), inside)


@triton.jit
def _corner(M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's first row and column. Tiles are taken in bands of eight rows, column by
    column, so that the programs that run together find each other's operands in L2."""
    down: tl.constexpr = (M + ROWS - 1) // ROWS
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    band, place = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    height = tl.minimum(down - 8 * band, 8)
    return (8 * band + place % height) * ROWS, place // height * COLUMNS


# fmt: off
@triton.jit
def _naive(
    left, right, out,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    """A thread for each element, which loads both factors of each multiplication."""
    top, side = _corner(M, N, ROWS, COLUMNS)
    rows, columns = top + tl.arange(0, ROWS)[:, None], side + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(K):
        a = tl.load(left + rows * K + k, rows < M, 0.0)
        total += a * tl.load(right + k * N + columns, columns < N, 0.0)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def _tiled(
    left, right, out, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    """Blocks of both operands go through shared memory, and the sums stay in registers. fp32 is
    multiplied on the ordinary cores, and 16-bit operands on the tensor cores."""
    top, side = _corner(M, N, ROWS, COLUMNS)
    rows, columns = top + tl.arange(0, ROWS)[:, None], side + tl.arange(0, COLUMNS)[None, :]
    steps = tl.arange(0, DEPTH)
    a_at = left + rows * K + steps[None, :]
    b_at = right + steps[:, None] * DOWN + columns * ACROSS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        a = tl.load(a_at, (rows < M) & (steps[None, :] < K - k), 0.0)
        b = tl.load(b_at, (columns < N) & (steps[:, None] < K - k), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")  # by default fp32 would become tf32
        a_at += DEPTH
        b_at += DEPTH * DOWN
    tl.store(out + rows * N + columns, total.to(out.dtype.element_ty), (rows < M) & (columns < N))


@triton.jit
def _with_tma(
    left, right, out,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    """Hopper's tensor memory accelerator fetches whole blocks and minds their edges, so no thread
    spends registers or cycles on addresses."""
    top, side = _corner(M, N, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        total = tl.dot(left.load([top, k]), right.load([side, k]).T, total)
    out.store([top, side], total.to(out.dtype))
# fmt: on
