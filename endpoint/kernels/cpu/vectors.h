// GCC's portable vectors, as wide as the processor has them.
#pragma once
#include <stdint.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

#define VECTOR __attribute__((vector_size(4 * LANES), aligned(4), may_alias))
typedef float floats VECTOR;
typedef int32_t ints VECTOR;

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define AT(address) (*(floats *)(address))

// A tile of sums is two vectors wide. It stays in registers only if its number of rows is a constant.
enum { PANEL = 2 * LANES, TILE_ROWS = REGISTERS == 32 ? 12 : 6 };
#define ROWS(count, function, ...) case count: if (count <= TILE_ROWS) function(count, __VA_ARGS__); break;
#define WITH_CONSTANT_ROWS(rows, ...) switch (rows) { \
    ROWS(1, __VA_ARGS__) ROWS(2, __VA_ARGS__) ROWS(3, __VA_ARGS__) ROWS(4, __VA_ARGS__) \
    ROWS(5, __VA_ARGS__) ROWS(6, __VA_ARGS__) ROWS(7, __VA_ARGS__) ROWS(8, __VA_ARGS__) \
    ROWS(9, __VA_ARGS__) ROWS(10, __VA_ARGS__) ROWS(11, __VA_ARGS__) ROWS(12, __VA_ARGS__) }

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }
INLINE floats all(float value) { return value - (floats){0}; }
INLINE floats choose(ints where, floats a, floats b) { return (floats)((where & (ints)a) | (~where & (ints)b)); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

// The first `count` lanes, or all, for the end of a row that is no whole number of vectors. The others are zero.
INLINE floats load_some(const float *from, int64_t count) {
#ifdef __AVX512F__
    return _mm512_maskz_loadu_ps(count >= LANES ? 0xffff : (1 << most(0, count)) - 1, from);
#else
    if (count >= LANES) return AT(from);
    floats some = all(0);
    for (int lane = 0; lane < count; lane++) some[lane] = from[lane];
    return some;
#endif
}

INLINE void store_some(float *to, int64_t count, floats some) {
    if (count >= LANES) AT(to) = some;
    else for (int lane = 0; lane < count; lane++) to[lane] = some[lane];
}

INLINE ints lane_numbers(void) {
    ints numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE float total(floats parts) {
    UNROLLED for (int gap = LANES / 2; gap; gap /= 2) parts += __builtin_shuffle(parts, lane_numbers() ^ gap);
    return parts[0];
}

INLINE float largest(floats parts) {
    UNROLLED for (int gap = LANES / 2; gap; gap /= 2) parts = larger(parts, __builtin_shuffle(parts, lane_numbers() ^ gap));
    return parts[0];
}

// To float32's precision between -87 and 88, zero below and constant above. NaN stays NaN.
INLINE floats exponential(floats x) {
    ints vanishes = x < -87.0f;
    x = choose(x > 88.0f, all(88), x);
    // Adding this leaves the nearest whole number in the low bits.
    const float rounder = 0x1.8p23f;
    floats shifted = x * 1.44269504f + rounder, power = shifted - rounder;
    floats rest = x - power * 0.693359375f + power * 2.12194440e-4f, series = all(1);
    UNROLLED for (int term = 7; term; term--) series = 1.0f + series * (rest * (1.0f / term));
    return choose(vanishes, all(0), series * (floats)(((ints)shifted + 127) << 23));
}
