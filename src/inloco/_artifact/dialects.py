"""What differs between CUDA and OpenCL: some words, and how a kernel takes its arguments."""

from inloco._artifact.source import ENTRY, Source

# Compile it with --fmad=false, as no product may be contracted with a later sum.
_CUDA = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
#define GLOBAL
#define LOCAL
#define PRIVATE
#define SHARED __shared__
#define TABLE __device__ const
#define ALIGNED(bytes) __align__(bytes)
#define FUNCTION __device__ __forceinline__
#define COLD __device__ __noinline__
#define RARE(condition) __builtin_expect(condition, 0)
#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define SYNCHRONISE __syncthreads
#define SYNCHRONISE_ALL __syncthreads
#define FENCE __threadfence
#define EXCHANGE atomicExch
#define COUNT_ONES __popcll
#define MATH_f32(name) name##f
#define MATH_f64(name) name
#define TO_BITS_f32 __float_as_uint
#define FROM_BITS_f32 __uint_as_float
#define TO_BITS_f64 __double_as_longlong
#define FROM_BITS_f64 __longlong_as_double
#define TRUNCATE(type, name) \\
    FUNCTION type TRUNCATE_##type(f32 x) { return __float2##name##_rz(x); } \\
    FUNCTION type TRUNCATE_##type(f64 x) { return __double2##name##_rz(x); }
TRUNCATE(i32, int) TRUNCATE(u32, uint) TRUNCATE(i64, ll) TRUNCATE(u64, ull)
FUNCTION f32 widen_half(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FUNCTION u16 narrow_half(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
"""

# Every device can convert to and from float16, even one that cannot compute in it.
_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32;
#define GLOBAL __global
#define LOCAL __local
#define PRIVATE __private
#define SHARED __local
#define TABLE __constant
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define FUNCTION static inline
#define COLD static
#define RARE(condition) (condition)
#define GROUP get_group_id(0)
#define THREAD get_local_id(0)
#define SYNCHRONISE() barrier(CLK_LOCAL_MEM_FENCE)
#define SYNCHRONISE_ALL() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#define EXCHANGE atomic_xchg
#define COUNT_ONES popcount
#define MATH_f32(name) name
#define MATH_f64(name) name
#define TO_BITS_f32 as_uint
#define FROM_BITS_f32 as_float
#define TO_BITS_f64 as_ulong
#define FROM_BITS_f64 as_double
#define TRUNCATE_i32 convert_int_sat
#define TRUNCATE_u32 convert_uint_sat
#define TRUNCATE_i64 convert_long_sat
#define TRUNCATE_u64 convert_ulong_sat
FUNCTION f32 widen_half(u16 bits) { return vload_half(0, (const half *)&bits); }
FUNCTION u16 narrow_half(f32 x) { u16 bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
"""
_OPENCL_FLOAT64 = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\ntypedef double f64;\n"


def cuda_text(source: Source) -> str:
    """The kernel takes a 64-bit word for each parameter: an address, or the integer."""
    parameters = ", ".join(
        f"{'char *' if is_memory else 'i64 '}p{number}" for number, is_memory in enumerate(source.is_memory)
    )
    # Unless told that three groups to a processor will do, the compiler spills registers to fit eight.
    head = f'extern "C" __global__ void __launch_bounds__({source.group_size}, 3) {ENTRY}({parameters})'
    return f"{_CUDA}{source.declarations}\n{head} {{\n{source.body}\n}}\n"


def opencl_text(source: Source, is_spilled: bool = False) -> str:
    """The kernel takes a buffer for each memory parameter, and then one struct of 64-bit words.

    That has a word for every parameter: the offset into its buffer, or the integer. If it `is_spilled` it
    comes in a buffer too, since a device may allow as little as 1,024 bytes of arguments.
    """
    words = "words->at" if is_spilled else "words.at"
    parameters = [f"GLOBAL char *m{number}" for number, is_memory in enumerate(source.is_memory) if is_memory]
    parameters.append("GLOBAL const Words *words" if is_spilled else "const Words words")
    lines = [
        f"typedef struct {{ i64 at[{max(len(source.is_memory), 1)}]; }} Words;",
        f"__kernel __attribute__((reqd_work_group_size({source.group_size}, 1, 1)))",
        f"void {ENTRY}({', '.join(parameters)}) {{",
        *(
            f"GLOBAL char *const p{number} = m{number} + {words}[{number}];"
            if is_memory
            else f"const i64 p{number} = {words}[{number}];"
            for number, is_memory in enumerate(source.is_memory)
        ),
    ]
    prelude = _OPENCL + _OPENCL_FLOAT64 * source.needs_float64
    return "\n".join([prelude, source.declarations, *lines, source.body, "}\n"])
