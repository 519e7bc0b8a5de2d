// Products of float32 rows with packed weights. matrix.py describes the layout.
//
// Each output is one running sum in input order, so it does not depend on the other rows or on the threads.
#pragma once
#include <omp.h>

#include "vectors.h"

// NARROW is float32 with one vector to a panel, for a LoRA of low rank.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, CODE4, NARROW };
enum { CODE_BLOCK = 64 };
// This many rows stay in the second-level cache while the panels go by.
enum { BAND_ROWS = 8 * TILE_ROWS };
// A lone tile asks for its weights this many bytes early.
enum { AHEAD = 4096 };

struct matrix {
    int64_t format, inputs, outputs;
    const ints *words;
    const floats *scales, *bias;
    const float *codes;
};

// A block of a row as 16-bit multiples of `step`.
struct rounded {
    int32_t pairs[CODE_BLOCK / 2];
    float step;
};

struct rows {
    const float *x;
    int64_t count;
    // Room for the same rows, rounded.
    struct rounded *rounded;
};

// Where a product goes: in rows that are `stride` apart. With a `share`, so much of it is added to what is there.
struct target {
    float *out;
    int64_t stride;
    float share;
};

struct tile {
    const struct matrix *matrix;
    const float *x;
    const struct rounded *rounded;
    int64_t panel;
    // Weights to ask memory for meanwhile, and how many bytes of them for each step.
    const char *ahead;
    int64_t pace;
};

// For one input of one panel.
INLINE int bits_of(int format) { return format == FLOAT32 ? 64 : format == INT8 ? 16 : format == CODE4 ? 8 : 32; }

INLINE floats looked_up(const float *codes, ints index) {
    if (LANES == 16) return __builtin_shuffle(AT(codes), index);
    floats low = __builtin_shuffle(AT(codes), AT(codes + LANES), index);
    if (LANES == 8) return low;
    return choose((index & 8) != 0, __builtin_shuffle(AT(codes + 8), AT(codes + 12), index), low);
}

INLINE floats weights_at(int format, const ints *words, int entry, const float *codes) {
    switch (format) {
    case FLOAT32: return (floats)words[entry];
    case NARROW: return (floats)*words;
    case BFLOAT16: return (floats)(*words << (entry ? 0 : 16) & ~0xffff);
    case FLOAT16: return (floats)(*words << (entry ? 0 : 16) >> 3 & (int32_t)0x8fffe000) * 0x1p112f;
    case INT8: return __builtin_convertvector(*words << (24 - 8 * entry) >> 24, floats);
    default: return looked_up(codes, *words >> 4 * entry);
    }
}

INLINE void sum_floats(int rows, int format, const struct tile *tile, floats results[][2]) {
    const struct matrix *m = tile->matrix;
    const int64_t inputs = m->inputs, panel = tile->panel, pace = tile->pace;
    const int bits = bits_of(format), step = bits < 32 ? 32 / bits : 1, stride = bits == 64 ? 2 : 1;
    const ints *words = m->words + panel * (inputs / step * stride);
    const char *ahead = tile->ahead;
    const float *x = tile->x;
    floats sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = all(0);
    for (int64_t input = 0; input < inputs; input += step, words += stride, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        if (stride == 2) __builtin_prefetch(ahead + pace / 2, 0, 2);
        UNROLLED for (int offset = 0; offset < step; offset++) {
            floats low = weights_at(format, words, 2 * offset, m->codes);
            floats high = weights_at(format, words, 2 * offset + 1, m->codes);
            if (format == CODE4) {
                const floats *scales = m->scales + 2 * ((uint64_t)(panel * inputs + input) / CODE_BLOCK);
                low *= scales[0], high *= scales[1];
            }
            UNROLLED for (int row = 0; row < rows; row++) {
                float value = x[row * inputs + input + offset];
                sums[row][0] += low * value;
                if (format != NARROW) sums[row][1] += high * value;
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) results[row][0] = sums[row][0], results[row][1] = sums[row][1];
}

#if defined(__AVX512VNNI__) && defined(__AVX512BW__) || defined(__AVX2__) && !defined(__AVX512F__)
#include "rounded.h"
#else
INLINE int rounds(const struct matrix *m) { return 0; }
INLINE void round_rows(struct rows in, int64_t inputs) {}
INLINE void sum_codes(int rows, const struct tile *tile, floats results[][2]) {}
#endif

static void multiply_tile(int64_t rows, const struct tile *tile, struct target to) {
    const struct matrix *m = tile->matrix;
    floats results[TILE_ROWS][2] __attribute__((aligned(64)));
#define FORMAT(format) case format: WITH_CONSTANT_ROWS(rows, sum_floats, format, tile, results) break;
    if (rounds(m)) WITH_CONSTANT_ROWS(rows, sum_codes, tile, results)
    else switch (m->format) { FORMAT(FLOAT32) FORMAT(BFLOAT16) FORMAT(FLOAT16) FORMAT(INT8) FORMAT(CODE4) FORMAT(NARROW) }
    for (int64_t vector = 2 * tile->panel; vector < least(2 * tile->panel + 2, parts_of(m->outputs, LANES)); vector++) {
        const int64_t left = m->outputs - vector * LANES;
        for (int row = 0; row < rows; row++) {
            float *out = to.out + row * to.stride + vector * LANES;
            floats result = results[row][vector % 2];
            if (m->format == FLOAT16 || m->format == INT8) result *= m->scales[vector];
            if (m->bias) result += m->bias[vector];
            if (to.share) result = load_some(out, left) + to.share * result;
            store_some(out, left, result);
        }
    }
}

// Every thread of the team calls it, and none waits for the others. `turn` says who begins, for small products.
static void multiply(const struct matrix *m, struct rows in, struct target to, int64_t turn) {
    const int64_t panels = parts_of(m->outputs, PANEL), bands = parts_of(in.count, BAND_ROWS);
    const int64_t threads = omp_get_num_threads(), thread = (omp_get_thread_num() + turn) % threads;
    const int64_t panel_bytes = m->inputs * LANES * bits_of(m->format) / 8, step_bytes = sizeof(ints) << (m->format == FLOAT32);
    for (int64_t band = 0; band < bands; band++) {
        const int64_t first = in.count * band / bands, count = in.count * (band + 1) / bands - first;
        const int64_t tiles = parts_of(count, TILE_ROWS), all_tiles = panels * tiles, pace = parts_of(step_bytes, tiles);
        for (int64_t index = all_tiles * thread / threads; index < all_tiles * (thread + 1) / threads; index++) {
            const int64_t panel = index / tiles, number = index % tiles;
            const int64_t start = first + count * number / tiles, end = first + count * (number + 1) / tiles;
            // Each tile fetches its share of the next panel, so that memory never waits for arithmetic.
            const int64_t distance = tiles == 1 ? AHEAD : panel_bytes + panel_bytes * number / tiles;
            const char *ahead = (const char *)m->words + panel * panel_bytes + distance;
            struct tile tile = {m, in.x + start * m->inputs, in.rounded + start * (m->inputs / CODE_BLOCK), panel, ahead, pace};
            multiply_tile(end - start, &tile, (struct target){to.out + start * to.stride, to.stride, to.share});
        }
    }
}

struct lora {
    const struct matrix *down, *up;
};

// The rows that one adapter serves, and its LoRA for each projection. `down` is null where it has none.
struct span {
    const struct lora *loras;
    int64_t start, stop;
};

struct adapters {
    const struct span *spans;
    int64_t count, most_rank;
    // Room for `most_rank` numbers for each row, for each of the matrices that are multiplied together.
    float *low_rank;
};

// The products of the same rows with several matrices, side by side. Their LoRAs start at `place` in each adapter's
// table. Every thread of the team calls it, and waits for the others at the end.
static void project(
    const struct matrix *const *matrices, int count, struct rows in, struct target to, const struct adapters *a, int64_t place
) {
    int coded = 0, turn = 0;
    for (int index = 0; index < count; index++) coded |= rounds(matrices[index]);
    if (coded) round_rows(in, matrices[0]->inputs);
    // Each LoRA's first factor goes with the matrix itself, and the second must wait for both.
    for (int second = 0; second <= (a->count > 0); second++) {
        struct target own = to;
        for (int index = 0; index < count; own.out += matrices[index++]->outputs) {
            if (!second) multiply(matrices[index], in, own, 0);
            for (const struct span *span = a->spans; span < a->spans + a->count; span++) {
                const struct lora *lora = span->loras + place + index;
                if (!lora->down) continue;
                const int64_t start = span->start, rows = span->stop - start;
                float *low_rank = a->low_rank + (index * in.count + start) * a->most_rank;
                if (second) multiply(lora->up, (struct rows){low_rank, rows}, (struct target){own.out + start * to.stride, to.stride, to.share ?: 1}, 0);
                else multiply(lora->down, (struct rows){in.x + start * lora->down->inputs, rows}, (struct target){low_rank, lora->down->outputs}, turn++);
            }
        }
#pragma omp barrier
    }
}
