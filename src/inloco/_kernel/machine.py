"""What schedules and elementary functions may know about the processor."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    # Without it, `fma` is a multiplication and an addition, each rounded.
    has_fma: bool
    has_half_conversion: bool
    # Whether floor, ceil, trunc and rint are instructions.
    has_rounding: bool
    # Element sizes, in bytes, that have masked loads and stores.
    masked_sizes: tuple[int, ...]
    # The instruction that sums four products of bytes: unsigned by signed, the same with a sum of two that
    # saturates in 16 bits, or signed by signed.
    int8_matmul: Literal["mixed", "saturating", "signed"] | None = None
    # A launch that touches this many bytes stores past the caches, which could not keep its result
    # anyway, and so saves reading each line before writing it. None where that does not pay.
    streaming_bytes: int | None = 28 << 20
    # Whether kernels are run by groups of threads. A vector is then what one thread moves in one access.
    is_gpu: bool = False


AVX512 = Machine(64, 32, True, True, True, (1, 2, 4, 8), "saturating")
AVX2 = Machine(32, 16, True, True, True, (4, 8), "saturating")
SSE2 = Machine(16, 16, False, False, False, ())
NEON = Machine(16, 32, True, True, True, (), None, None)
GPU = Machine(16, 64, True, True, True, (), None, None, is_gpu=True)
