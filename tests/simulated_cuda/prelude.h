// What NVRTC gives a kernel, for g++. The intrinsics follow the PTX manual.

typedef __SIZE_TYPE__ size_t;
extern "C" __attribute__((const)) unsigned simulated_block(), simulated_thread();
extern "C" void simulated_barrier(int line);
struct Index { unsigned x; };

#define blockIdx (Index{simulated_block()})
#define threadIdx (Index{simulated_thread()})
#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
// The compiler must not take shared memory to be this thread's alone.
#define __syncthreads() ({ __threadfence(); simulated_barrier(__LINE__); __threadfence(); })
#define __threadfence() __asm__ volatile("" ::: "memory")
#define __popcll __builtin_popcountll
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

#define BOTH(name) extern "C" float name##f(float); extern "C" double name(double);
BOTH(sqrt) BOTH(fabs) BOTH(floor) BOTH(ceil) BOTH(trunc) BOTH(rint)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);

// Fibers change only at barriers.
template <class Word> inline Word atomicExch(Word *address, Word value) {
    const Word old = *address;
    *address = value;
    return old;
}

template <class Integer, class Float> inline Integer saturated(Float x) {
    const Integer top_bit = (Integer)1 << (8 * sizeof(Integer) - 1);
    const Integer lowest = top_bit < 0 ? top_bit : 0, highest = ~lowest;
    if (x != x) return sizeof(Integer) == 8 || sizeof(Float) == 8 ? top_bit : 0;
    return x <= (Float)lowest ? lowest : x >= (Float)highest ? highest : (Integer)x;
}
#define SATURATING(name, type) \
    inline type __float2##name##_rz(float x) { return saturated<type>(x); } \
    inline type __double2##name##_rz(double x) { return saturated<type>(x); }
SATURATING(int, int) SATURATING(uint, unsigned) SATURATING(ll, long long) SATURATING(ull, unsigned long long)

// Inline PTX becomes calls of these. A NaN loses its sign and payload.
inline float cvt_f32_f16(unsigned short bits) {
    const float x = __builtin_bit_cast(_Float16, bits);
    return x != x ? __uint_as_float(0x7fffffff) : x;
}
inline unsigned short cvt_rn_f16_f32(float x) {
    return x != x ? 0x7fff : __builtin_bit_cast(unsigned short, (_Float16)x);
}
