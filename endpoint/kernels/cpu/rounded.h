// 4-bit weights times rows that are rounded to 16-bit integers, which AVX2 and AVX-512 VNNI multiply faster than floats.
// Each block of each row has a step of its own. The error is about 1e-4 of a product, and a thousandth of NF4's own.
#pragma once

// The codes, which lie between -1 and 1, become multiples of 1 / CODE_STEPS, and NF4's lie close to those. A block's
// sum then fits 32 bits if the magnitudes in the row's block total at most TOTAL_STEPS, and half a step each.
enum { CODE_STEPS = 8357, TOTAL_STEPS = INT32_MAX / CODE_STEPS - CODE_BLOCK };

// A narrower product is too little of a step to be worth any error.
INLINE int rounds(const struct matrix *m) { return m->format == CODE4 && m->inputs >= 512; }

typedef int16_t shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// Adding this leaves the nearest whole number in the low bits.
INLINE ints in_low_bits(floats x) { return (ints)(x + 0x1.8p23f); }

static void round_rows(struct rows in, int64_t inputs) {
    // A shift of the weights' words brings inputs 0 and 2 together, or 1 and 3.
    const ints lanes = lane_numbers(), order = (lanes & ~3) | (lanes & 1) << 1 | (lanes & 2) >> 1;
#pragma omp for schedule(static)
    for (int64_t block = 0; block < in.count * inputs / CODE_BLOCK; block++) {
        const floats *x = (const floats *)(in.x + block * CODE_BLOCK);
        floats sums = all(0), peaks = all(0);
        UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++) {
            const floats magnitude = (floats)((ints)x[i] & INT32_MAX);
            sums += magnitude, peaks = larger(magnitude, peaks);
        }
        // A NaN passes through the step to the results.
        const float fits = largest(peaks) / INT16_MAX, sums_fit = total(sums) / TOTAL_STEPS + 1e-37f;
        const float step = in.rounded[block].step = fits > sums_fit ? fits : sums_fit;
        UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++)
            ((shorts *)in.rounded[block].pairs)[i] = __builtin_convertvector(in_low_bits(__builtin_shuffle(x[i], order) * (1 / step)), shorts);
    }
}

// `pairs_at` gives each output's weights for two of a word's four inputs. The sums are in assembly, because GCC 12
// copies them to other registers and back around the intrinsics.
#ifdef __AVX512F__
typedef __m512i code_table;

// The lookup reads five bits, so the table is there twice.
INLINE code_table table_of(const float *codes) {
    return _mm512_broadcast_i64x4(_mm512_cvtepi32_epi16(_mm512_cvtps_epi32(AT(codes) * (float)CODE_STEPS)));
}

INLINE ints pairs_at(code_table table, ints word, int pair, int half) {
    return (ints)_mm512_permutexvar_epi16((__m512i)(word >> (8 * pair + 4 * half)), table);
}

#define ADD_PAIRS(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
// AVX2 looks up only bytes, so the codes' low and high bytes have a table each.
typedef struct { __m256i low, high; } code_table;

INLINE code_table table_of(const float *codes) {
    const __m256i apart = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0));
    const ints first = (ints)_mm256_shuffle_epi8((__m256i)in_low_bits(AT(codes) * (float)CODE_STEPS), apart);
    const ints second = (ints)_mm256_shuffle_epi8((__m256i)in_low_bits(AT(codes + LANES) * (float)CODE_STEPS), apart);
    const ints lows = (lane_numbers() & 3) * 4;
    return (code_table){(__m256i)__builtin_shuffle(first, second, lows), (__m256i)__builtin_shuffle(first, second, lows + 1)};
}

INLINE ints pairs_at(code_table table, ints word, int pair, int half) {
    const __m256i by_pair = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const __m256i index = (__m256i)((ints)_mm256_shuffle_epi8((__m256i)word, by_pair) >> 4 * half & 0x0f0f0f0f);
    const __m256i low = _mm256_shuffle_epi8(table.low, index), high = _mm256_shuffle_epi8(table.high, index);
    return (ints)(pair ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
}

#define ADD_PAIRS(sum, a, b) __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)))
#endif

INLINE void sum_codes(int rows, const struct tile *tile, floats results[][2]) {
    const struct matrix *m = tile->matrix;
    const int64_t blocks = m->inputs / CODE_BLOCK, pace = tile->pace;
    const code_table table = table_of(m->codes);
    const ints *words = m->words + tile->panel * m->inputs / 4;
    const floats *scales = m->scales + 2 * tile->panel * blocks;
    const char *ahead = tile->ahead;
    UNROLLED for (int row = 0; row < rows; row++) results[row][0] = results[row][1] = all(0);
    for (const struct rounded *x = tile->rounded; x < tile->rounded + blocks; x++, scales += 2) {
        ints sums[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (ints){0};
        __builtin_prefetch(scales + 16, 0, 2), __builtin_prefetch(scales + 17, 0, 2);
        for (int at = 0; at < CODE_BLOCK / 2; at += 2, words++, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            const ints word = *words;
            UNROLLED for (int pair = 0; pair < 2; pair++) {
                const ints low = pairs_at(table, word, pair, 0), high = pairs_at(table, word, pair, 1);
                UNROLLED for (int row = 0; row < rows; row++) {
                    const ints values = x[row * blocks].pairs[at + pair] + (ints){0};
                    ADD_PAIRS(sums[row][0], low, values);
                    ADD_PAIRS(sums[row][1], high, values);
                }
            }
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            const floats scale = scales[half] * (1.0f / CODE_STEPS);
            UNROLLED for (int row = 0; row < rows; row++)
                results[row][half] += __builtin_convertvector(sums[row][half], floats) * (scale * x[row * blocks].step);
        }
    }
}
