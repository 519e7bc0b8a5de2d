// Products of float32 rows with packed weights. matrix.py describes the layout.
//
// Each output is one running sum in input order, so it does not depend on the other rows or on the threads.
#pragma once
#include "vectors.h"

enum { FLOAT32, BFLOAT16, FLOAT16, INT8, CODE4 };
enum { PANEL = 2 * LANES, TILE_ROWS = REGISTERS == 32 ? 12 : 6, CODE_BLOCK = 64 };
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

INLINE int bits_of(int format) { return format == FLOAT32 ? 32 : format == INT8 ? 8 : format == CODE4 ? 4 : 16; }

INLINE floats looked_up(const float *codes, ints index) {
    if (LANES == 16) return __builtin_shuffle(AT(codes), index);
    floats low = __builtin_shuffle(AT(codes), AT(codes + LANES), index);
    if (LANES == 8) return low;
    return choose((index & 8) != 0, __builtin_shuffle(AT(codes + 8), AT(codes + 12), index), low);
}

INLINE floats weights_at(int format, const ints *words, int entry, const float *codes) {
    switch (format) {
    case FLOAT32: return (floats)words[entry];
    case BFLOAT16: return (floats)(*words << (entry ? 0 : 16) & ~0xffff);
    case FLOAT16: return (floats)(*words << (entry ? 0 : 16) >> 3 & (int32_t)0x8fffe000) * 0x1p112f;
    case INT8: return __builtin_convertvector(*words << (24 - 8 * entry) >> 24, floats);
    default: return looked_up(codes, *words >> 4 * entry);
    }
}

// Where a product goes: in rows that are `stride` apart. With a `share`, so much of it is added to what is there.
struct target {
    float *out;
    int64_t stride;
    float share;
};

struct tile {
    const struct matrix *matrix;
    const float *x;
    struct target to;
    int64_t panel;
    // Weights to ask memory for meanwhile, and how many bytes of them for each step.
    const char *ahead;
    int64_t pace;
};

INLINE void multiply_tile(int format, int rows, const struct tile *tile) {
    const struct matrix *m = tile->matrix;
    const int64_t inputs = m->inputs, panel = tile->panel, pace = tile->pace;
    const int bits = bits_of(format), step = bits < 16 ? 16 / bits : 1, stride = bits == 32 ? 2 : 1;
    const ints *words = m->words + panel * (inputs / step * stride);
    const char *ahead = tile->ahead;
    const float *x = tile->x;
    floats sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = all(0);
    for (int64_t input = 0; input < inputs; input += step, words += stride, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        if (bits == 32) __builtin_prefetch(ahead + pace / 2, 0, 2);
        UNROLLED for (int offset = 0; offset < step; offset++) {
            floats low = weights_at(format, words, 2 * offset, m->codes);
            floats high = weights_at(format, words, 2 * offset + 1, m->codes);
            if (format == CODE4) {
                const floats *scales = m->scales + 2 * ((uint64_t)(panel * inputs + input) / CODE_BLOCK);
                low *= scales[0], high *= scales[1];
            }
            UNROLLED for (int row = 0; row < rows; row++) {
                float value = x[row * inputs + input + offset];
                sums[row][0] += low * value, sums[row][1] += high * value;
            }
        }
    }
    floats results[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) results[row][0] = sums[row][0], results[row][1] = sums[row][1];
    for (int row = 0; row < rows; row++)
        for (int half = 0; half < 2; half++) {
            int64_t vector = 2 * panel + half, left = m->outputs - vector * LANES;
            float *out = tile->to.out + row * tile->to.stride + vector * LANES;
            floats result = results[row][half];
            if (format == FLOAT16 || format == INT8) result *= m->scales[vector];
            if (m->bias) result += m->bias[vector];
            if (tile->to.share) result = load_some(out, left) + tile->to.share * result;
            store_some(out, left, result);
        }
}

// The sums stay in registers only if the format and the number of rows are constants.
#define ROWS(format, count) case count: if (count <= TILE_ROWS) multiply_tile(format, count, tile); break;
#define FORMAT(format) case format: switch (rows) { \
    ROWS(format, 1) ROWS(format, 2) ROWS(format, 3) ROWS(format, 4) ROWS(format, 5) ROWS(format, 6) \
    ROWS(format, 7) ROWS(format, 8) ROWS(format, 9) ROWS(format, 10) ROWS(format, 11) ROWS(format, 12) } break;

static void multiply_any_tile(int64_t rows, const struct tile *tile) {
    switch (tile->matrix->format) { FORMAT(FLOAT32) FORMAT(BFLOAT16) FORMAT(FLOAT16) FORMAT(INT8) FORMAT(CODE4) }
}

// Every thread of the team calls it. None waits for the others at the end.
static void multiply(const struct matrix *m, const float *x, int64_t rows, struct target to) {
    const int64_t panels = parts_of(m->outputs, PANEL), bands = parts_of(rows, BAND_ROWS);
    const int bits = bits_of(m->format);
    const int64_t panel_bytes = m->inputs * PANEL * bits / 8, step_bytes = sizeof(ints) * (bits == 32 ? 2 : 1);
    for (int64_t band = 0; band < bands; band++) {
        const int64_t first = rows * band / bands, count = rows * (band + 1) / bands - first;
        const int64_t tiles = parts_of(count, TILE_ROWS);
#pragma omp for schedule(static) nowait
        for (int64_t panel = 0; panel < panels; panel++)
            for (int64_t number = 0; number < tiles; number++) {
                int64_t start = first + count * number / tiles, end = first + count * (number + 1) / tiles;
                // Each tile fetches its share of the next panel, so that memory never waits for arithmetic.
                int64_t distance = tiles == 1 ? AHEAD : panel_bytes + panel_bytes * number / tiles;
                const char *ahead = (const char *)m->words + panel * panel_bytes + distance;
                struct tile tile = {m, x + start * m->inputs, to, panel, ahead, parts_of(step_bytes, tiles)};
                tile.to.out += start * to.stride;
                multiply_any_tile(end - start, &tile);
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
    // Room for `most_rank` numbers for each row.
    float *low_rank;
};

// A product with the LoRAs at `place` in each adapter's table. Threads wait for each other only if there are any.
static void project(
    const struct matrix *m, const float *x, int64_t rows, struct target to, const struct adapters *a, int64_t place
) {
    multiply(m, x, rows, to);
    for (const struct span *span = a->spans; span < a->spans + a->count; span++) {
        const struct lora *lora = span->loras + place;
        if (!lora->down) continue;
        const int64_t count = span->stop - span->start;
        multiply(lora->down, x + span->start * m->inputs, count, (struct target){a->low_rank, lora->down->outputs});
#pragma omp barrier
        multiply(lora->up, a->low_rank, count, (struct target){to.out + span->start * to.stride, to.stride, to.share ?: 1});
#pragma omp barrier
    }
}
