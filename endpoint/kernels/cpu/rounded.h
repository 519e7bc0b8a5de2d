// 4-bit weights times rows that are rounded to 16-bit integers, which AVX-512 VNNI multiplies twice as fast as floats.
// Each block of each row has a step of its own. The error is about 1e-4 of a product, and a thousandth of NF4's own.
#pragma once

// The codes, which lie between -1 and 1, become multiples of 1 / CODE_STEPS, and NF4's lie close to those. A block's
// sum then fits 32 bits if the magnitudes in the row's block total at most TOTAL_STEPS, and half a step each.
enum { CODE_STEPS = 8357, TOTAL_STEPS = INT32_MAX / CODE_STEPS - CODE_BLOCK };

// A narrower product is too little of a step to be worth any error.
INLINE int rounds(const struct matrix *m) { return m->format == CODE4 && m->inputs >= 512; }

static void round_rows(struct rows in, int64_t inputs) {
    // A shift of the weights' words brings inputs 0 and 2 together, or 1 and 3.
    const ints order = {0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15};
#pragma omp for schedule(static)
    for (int64_t block = 0; block < in.count * inputs / CODE_BLOCK; block++) {
        const floats *x = (const floats *)(in.x + block * CODE_BLOCK);
        floats sums = all(0), peaks = all(0);
        UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++)
            sums += _mm512_abs_ps(x[i]), peaks = larger(_mm512_abs_ps(x[i]), peaks);
        // A NaN passes through the step to the results.
        const float fits = largest(peaks) / INT16_MAX, sums_fit = total(sums) / TOTAL_STEPS + 1e-37f;
        const float step = in.rounded[block].step = fits > sums_fit ? fits : sums_fit;
        UNROLLED for (int i = 0; i < CODE_BLOCK / LANES; i++) {
            __m512i steps = _mm512_cvtps_epi32(__builtin_shuffle(x[i], order) * (1 / step));
            _mm256_storeu_si256((__m256i *)in.rounded[block].pairs + i, _mm512_cvtsepi32_epi16(steps));
        }
    }
}

// In assembly, because GCC 12 copies the sum to another register and back around the intrinsic.
#define ADD_PAIRS(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

INLINE void sum_codes(int rows, const struct tile *tile, floats results[][2]) {
    const struct matrix *m = tile->matrix;
    const int64_t blocks = m->inputs / CODE_BLOCK, pace = tile->pace;
    // The lookup reads five bits, so the table is there twice.
    const __m512i table = _mm512_broadcast_i64x4(_mm512_cvtepi32_epi16(_mm512_cvtps_epi32(AT(m->codes) * (float)CODE_STEPS)));
    const ints *words = m->words + tile->panel * m->inputs / 4;
    const floats *scales = m->scales + 2 * tile->panel * blocks;
    const char *ahead = tile->ahead;
    UNROLLED for (int row = 0; row < rows; row++) results[row][0] = results[row][1] = all(0);
    for (const struct rounded *x = tile->rounded; x < tile->rounded + blocks; x++, scales += 2) {
        __m512i sums[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = _mm512_setzero_si512();
        __builtin_prefetch(scales + 16, 0, 2), __builtin_prefetch(scales + 17, 0, 2);
        for (int at = 0; at < CODE_BLOCK / 2; at += 2, words++, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            const ints word = *words;
            UNROLLED for (int pair = 0; pair < 2; pair++) {
                __m512i low = _mm512_permutexvar_epi16((__m512i)(word >> 8 * pair), table);
                __m512i high = _mm512_permutexvar_epi16((__m512i)(word >> (8 * pair + 4)), table);
                UNROLLED for (int row = 0; row < rows; row++) {
                    __m512i values = _mm512_set1_epi32(x[row * blocks].pairs[at + pair]);
                    ADD_PAIRS(sums[row][0], low, values);
                    ADD_PAIRS(sums[row][1], high, values);
                }
            }
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            const floats scale = scales[half] * (1.0f / CODE_STEPS);
            UNROLLED for (int row = 0; row < rows; row++)
                results[row][half] += _mm512_cvtepi32_ps(sums[row][half]) * (scale * x[row * blocks].step);
        }
    }
}
