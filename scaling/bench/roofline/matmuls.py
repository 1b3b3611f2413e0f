"""Matrix products on random data, in each precision that the device has."""

import math
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from scaling.bench.precision import set_tf32
from scaling.bench.roofline.subject import Call, Subject
from scaling.hardware import cpu
from scaling.hardware.sampler import GpuSampler
from scaling.records.roofline import Kernel
from scaling.runtime.devices import describe

Shape = tuple[int, int, int]  # M x K times K x N, as (M, N, K)

# The types of the operands and of the product.
_DTYPES = {
    "fp32": (torch.float32, torch.float32),
    "tf32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp8": (torch.float8_e4m3fn, torch.bfloat16),
    "int8": (torch.int8, torch.int32),
}
_SIZES = {"cpu": [64, 256, 1024, 4096], "cuda": [64, 256, 1024, 4096, 8192, 16384]}
_MISALIGNED_UP_TO = {"cpu": 1024, "cuda": 4096}
_LONGEST_CALL_S = 4  # of the default sizes; those that are asked for take what they take
_SUSTAINED = 20  # times roofline.seconds of load, and as long again timed
_TOLERANCE = 0.03  # of an element, and of a typical one; one step of bf16 is up to 0.008


class Product(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor  # column-major, like a linear layer's weight; fp8 takes no other
    out: torch.Tensor
    precision: str

    @classmethod
    def random(cls, subject: Subject, shape: Shape, precision: str) -> Self:
        """Zeros would draw less power, and run faster."""
        (m, n, k), (dtype, out_dtype) = shape, _DTYPES[precision]
        subject.need((m + n) * k * dtype.itemsize + 4 * max(m, n) * k + m * n * out_dtype.itemsize)
        left, right = (_random(rows, k, dtype, subject.device) for rows in (m, n))
        out = torch.zeros(m, n, dtype=out_dtype, device=subject.device)
        return cls(left, right.t(), out, precision)

    def by_torch(self) -> Call:
        set_tf32(self.precision == "tf32")
        if self.precision == "int8":
            return partial(torch._int_mm, self.left, self.right, out=self.out)
        if self.precision == "fp8":
            one = torch.ones((), device=self.out.device)
            scaled = partial(torch._scaled_mm, out_dtype=self.out.dtype, out=self.out)
            return partial(scaled, self.left, self.right, one, one)
        return partial(torch.mm, self.left, self.right, out=self.out)

    def by_numpy(self) -> Call:
        return partial(np.matmul, self.left.numpy(), self.right.numpy(), out=self.out.numpy())

    def fields(self) -> dict[str, Any]:
        (m, k), n = self.left.shape, self.right.shape[1]
        moved = self.left.nbytes + self.right.nbytes + self.out.nbytes
        sizes = {"flops": 2 * m * n * k, "moved_bytes": moved, "size_bytes": moved}
        return {"precision": self.precision, "shape": [m, n, k], **sizes}

    def spot_check(self) -> int:
        """The wrong elements on a grid of them, against fp64 on the host."""
        rows, columns = (slice(None, None, size // 32 + 1) for size in self.out.shape)
        parts = self.left[rows], self.right[:, columns], self.out[rows, columns]
        left, right, out = (each.float().cpu().double() for each in parts)
        return count_wrong(out, left @ right)


def count_wrong(found: torch.Tensor, expected: torch.Tensor) -> int:
    """NaN is wrong too."""
    expected = expected.float()
    typical = float(expected.square().mean().sqrt())
    return int((~torch.isclose(found.float(), expected, _TOLERANCE, _TOLERANCE * typical)).sum())


def size_up_to(subject: Subject, limit: int) -> int:
    sizes = _sizes(subject)
    return max((size for size in sizes if size <= limit), default=sizes[0])


def _half_precision(subject: Subject) -> str:
    return "bf16" if describe(subject.device).bf16 else "fp16"


def measure(subject: Subject) -> None:
    asked = subject.settings.precision
    for precision in _DTYPES if asked == "auto" else [asked]:
        if reason := _lacking(subject, precision):
            subject.skip(f"matmul in {precision}", reason)
            continue
        _squares(subject, precision, "torch")
        if subject.in_detail:
            odd = (size_up_to(subject, _MISALIGNED_UP_TO[subject.roof.device]) - 1) | 1
            _point(subject, (odd, odd, odd), precision, "misaligned")
        if subject.on_gpu and not subject.asked_sizes:
            for name, shape in _fitted_shapes(subject).items():
                _point(subject, shape, precision, name)
    if subject.on_gpu and asked in ("auto", _half_precision(subject)):
        with subject.trying("sustained matmul"):
            _sustained(subject)
    elif not subject.on_gpu and asked in ("auto", "fp32"):
        # Which library is faster depends on the CPU's maker. It is last, as its threads spin on.
        with threadpool_limits(subject.roof.threads, "blas"):
            _squares(subject, "fp32", "numpy")


def _sizes(subject: Subject) -> list[int]:
    return sorted(set(subject.asked_sizes or _SIZES[subject.roof.device]))


def _lacking(subject: Subject, precision: str) -> str | None:
    if not subject.on_gpu:
        return None if precision in cpu.precisions() else "this CPU shows no instructions for it"
    gpu = describe(subject.device)
    if precision in ("tf32", "bf16") and not getattr(gpu, precision):
        return "it needs a GPU from Ampere on"
    return "it needs a GPU from Ada or Hopper on" if precision == "fp8" and not gpu.fp8 else None


def _squares(subject: Subject, precision: str, name: str) -> None:
    rates: list[float] = []
    for size in _sizes(subject):
        call_s = 2 * size**3 / max(rates, default=math.inf)
        if call_s > _LONGEST_CALL_S and not subject.asked_sizes:
            asking = f"device={subject.roof.device} roofline.sizes=[{size}]"
            reason = f"one call would take {call_s:.0f} s: ask for it with {asking}"
            subject.skip(_named((size, size, size), precision, name), reason)
        elif point := _point(subject, (size, size, size), precision, name):
            rates.append(point.flops_per_s or math.inf)


def _fitted_shapes(subject: Subject) -> dict[str, Shape]:
    """A square leaves some SMs idle in its last wave of tiles, and so stays under the peak."""
    sms = torch.cuda.get_device_properties(subject.device).multi_processor_count
    return {
        "whole waves": (4096, 64 * sms, 4096),  # 8 tiles of 128 x 256 for each SM
        # The fastest on an H100 in github.com/stas00/ml-engineering's search, at 794 TFLOP/s.
        "one deep wave": (2048, 2048, 13312),
    }


def _point(subject: Subject, shape: Shape, precision: str, name: str) -> Kernel | None:
    # Which shapes and devices these two take changes with torch and cuBLAS, so torch is asked.
    refusals = [RuntimeError] if precision in ("fp8", "int8") else []
    with subject.trying(_named(shape, precision, name), *refusals):
        return _timed(subject, Product.random(subject, shape, precision), name)
    return None


def _timed(subject: Subject, product: Product, name: str) -> Kernel:
    call = product.by_numpy() if name == "numpy" else product.by_torch()
    point = subject.time(call, test="matmul", name=name, **product.fields())
    point.wrong = product.spot_check()
    return point


def _sustained(subject: Subject) -> None:
    """A GPU holds its peak only until its power limit or its temperature lowers the clock."""
    size = size_up_to(subject, 8192)
    product = Product.random(subject, (size, size, size), _half_precision(subject))
    call = product.by_torch()
    call()
    calls = math.ceil(subject.seconds / subject.sample(call, 3))

    def under_load() -> float:
        """In pieces, for the watchdog would take one long wait for a hang."""
        return fmean(subject.sample(call, calls) for _ in range(_SUSTAINED))

    under_load()
    with GpuSampler(subject.world.ranks[subject.roof.rank].gpu_uuid) as sampler:
        samples = [under_load()]
    subject.roof.gpu_use = sampler.use(subject.roof.rank)
    fields = product.fields() | {"wrong": product.spot_check()}
    subject.add(samples, _SUSTAINED * calls, test="matmul", name="sustained", **fields)


def _named(shape: Shape, precision: str, name: str) -> str:
    return f"matmul in {precision}, {' x '.join(map(str, shape))}, {name}"


def _random(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype == torch.int8:
        return torch.randint(-127, 128, (rows, columns), dtype=dtype, device=device)
    return torch.randn(rows, columns, device=device).to(dtype)
