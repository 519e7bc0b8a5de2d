// Attention that reads keys and values where they lie in the pool.
//
// Scores and results are products of squares of PANEL by PANEL numbers. The squares are cut at fixed positions, and
// each sum runs in the order of its terms, so a token's result does not depend on the tokens that go with it.
#pragma once
#include <math.h>
#include <omp.h>
#include <string.h>

#include "vectors.h"

// About this many queries of one sequence share each square of keys and values.
enum { QUERIES_TOGETHER = 48 };

typedef floats line[2];

// A sequence's tokens are neighbours, and nothing is padded.
struct token {
    int64_t position, left;
    const int64_t *slots;
};

struct attention {
    // [slot, head, dimension]
    float *keys, *values;
    const float *sinks;
    int64_t heads, key_heads, size, window;
    double scale, cap;
};

// A few neighbouring tokens and key/value heads. For each of those heads it has a row for each token's query heads.
struct task {
    const struct attention *layer;
    const struct token *token;
    int64_t tokens, first_head, heads, group;
};

// PANEL positions by PANEL dimensions of the pool, of which `width` lie within the head.
struct square {
    const float *store;
    // For each position: where its slot starts, and where the part is that will be read after this head's.
    const int64_t *slots, *next;
    int64_t width;
};

static void remember(const struct attention *a, const struct token *token, const float *keys, const float *values) {
    const int64_t width = a->key_heads * a->size, slot = token->slots[token->position];
    memcpy(a->keys + slot * width, keys, width * sizeof(float));
    memcpy(a->values + slot * width, values, width * sizeof(float));
}

// A token sees the positions from `earliest` up to but not including `end`.
INLINE int64_t end(const struct task *t, int64_t token) { return t->token->position + token + 1; }
INLINE int64_t earliest(const struct task *t, int64_t token) {
    return t->layer->window ? most(0, end(t, token) - t->layer->window) : 0;
}

INLINE floats fetch(struct square s, int64_t position, int half) {
    __builtin_prefetch(s.store + s.next[position] + half * LANES, 0, 2);
    return load_some(s.store + s.slots[position] + half * LANES, s.width - half * LANES);
}

static void transpose(struct square keys, line *turned) {
    const ints even = 2 * lane_numbers();
    for (int quarter = 0; quarter < 4; quarter++) {
        floats old[LANES], new[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) new[i] = fetch(keys, quarter / 2 * LANES + i, quarter % 2);
        UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
            UNROLLED for (int i = 0; i < LANES; i++) old[i] = new[i];
            UNROLLED for (int i = 0; i < LANES; i++)
                new[i] = __builtin_shuffle(old[2 * i % LANES], old[2 * i % LANES + 1], even + 2 * i / LANES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) turned[quarter % 2 * LANES + i][quarter / 2] = new[i];
    }
}

// Adds the product of some columns of `x` with those lines of `turned`, or without it of `values`.
INLINE void add_tile(int rows, line *out, const line *x, const line *turned, struct square values, int64_t from, int64_t to) {
    line sums[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = out[row][0], sums[row][1] = out[row][1];
    for (int64_t index = from; index < to; index++) {
        floats low, high;
        if (turned) low = turned[index][0], high = turned[index][1];
        else low = fetch(values, index, 0), high = fetch(values, index, 1);
        UNROLLED for (int row = 0; row < rows; row++) {
            float value = ((const float *)x[row])[index];
            sums[row][0] += low * value, sums[row][1] += high * value;
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

static void add_scores(int64_t rows, line *scores, const line *queries, struct square keys) {
    line turned[PANEL] __attribute__((aligned(64)));
    transpose(keys, turned);
    for (int64_t row = 0; row < rows; row += TILE_ROWS)
        WITH_CONSTANT_ROWS(least(TILE_ROWS, rows - row), add_tile, scores + row, queries + row, turned, keys, 0, keys.width)
}

static void add_values(const struct task *t, line *out, const line *weights, struct square values, int64_t start) {
    // A value that a token does not see is left out, not given a weight of zero, since it may be NaN.
    const int64_t together = earliest(t, t->tokens - 1) <= start && start + PANEL <= end(t, 0) ? t->tokens : 1;
    for (int64_t token = 0; token < t->tokens; token += together) {
        const int64_t from = most(0, earliest(t, token) - start), to = least(PANEL, end(t, token) - start);
        for (int64_t row = token * t->group, stop = row + together * t->group; row < stop; row += TILE_ROWS)
            WITH_CONSTANT_ROWS(least(TILE_ROWS, stop - row), add_tile, out + row, weights + row, 0, values, from, to)
    }
}

// Goes through the keys to make `scores` from `heads`, or through the values to make `heads` from `scores`.
static void sweep(const struct task *t, int of_values, line *heads, line *scores) {
    const struct attention *a = t->layer;
    const int64_t each = t->tokens * t->group, rows = t->heads * each, last = end(t, t->tokens - 1) - 1;
    for (int64_t start = earliest(t, 0) / PANEL * PANEL; start <= last; start += PANEL) {
        int64_t slots[PANEL], next_head[PANEL], next_slots[PANEL];
        for (int index = 0; index < PANEL; index++) {
            slots[index] = t->token->slots[least(start + index, last)] * a->key_heads * a->size;
            next_head[index] = slots[index] + a->size;
            next_slots[index] = (t->token->slots[least(start + PANEL + index, last)] * a->key_heads - t->heads + 1) * a->size;
        }
        if (!of_values) memset(scores + start / PANEL * rows, 0, rows * sizeof(line));
        for (int64_t head = 0; head < t->heads; head++)
            for (int64_t at = 0; at < a->size; at += PANEL) {
                const float *store = (of_values ? a->values : a->keys) + (t->first_head + head) * a->size + at;
                const struct square square = {store, slots, head + 1 < t->heads ? next_head : next_slots, least(PANEL, a->size - at)};
                line *own = heads + at / PANEL * rows + head * each, *own_scores = scores + start / PANEL * rows + head * each;
                if (of_values) add_values(t, own, own_scores, square, start);
                else add_scores(each, own_scores, own, square);
            }
    }
}

INLINE int64_t token_of(const struct task *t, int64_t row) { return row / t->group % t->tokens; }
INLINE int64_t head_of(const struct task *t, int64_t row) {
    return (t->first_head + row / t->group / t->tokens) * t->group + row % t->group;
}

// Turns a row's scores into weights, and returns their total. A sink is one more score, whose value is zero.
static float weigh(const struct task *t, line *scores, int64_t row) {
    const struct attention *a = t->layer;
    const int32_t from = earliest(t, token_of(t, row)), to = end(t, token_of(t, row)), rows = t->heads * t->tokens * t->group;
    const float scale = a->scale, cap = a->cap, sink = a->sinks ? a->sinks[head_of(t, row)] : -INFINITY;
    floats peaks = all(sink), sums = all(0);
    for (uint32_t vector = from / LANES; vector * LANES < to; vector++) {
        floats *own = scores[vector / 2 * rows + row] + vector % 2, found = *own * scale;
        if (cap) found = cap - 2 * cap / (exponential(found * (2 / cap)) + 1);
        ints index = lane_numbers() + (int32_t)vector * LANES;
        *own = choose((index >= from) & (index < to), found, all(-INFINITY));
        peaks = larger(*own, peaks);
    }
    const float peak = largest(peaks);
    for (uint32_t vector = from / LANES; vector * LANES < to; vector++) {
        floats *own = scores[vector / 2 * rows + row] + vector % 2;
        sums += *own = exponential(*own - peak);
    }
    return total(sums) + expf(sink - peak);
}

// The tokens' queries are `stride` apart.
static void attend(const struct task *t, const float *queries, int64_t stride, float *out, line *room) {
    const int64_t size = t->layer->size, rows = t->heads * t->tokens * t->group, parts = parts_of(size, PANEL);
    // [part of the head, row], for the queries and then the results; and [square of positions, row].
    line *heads = room, *scores = room + parts * rows;
    float totals[rows];
    for (int64_t row = 0; row < rows; row++) {
        const float *query = queries + token_of(t, row) * stride + head_of(t, row) * size;
        for (int64_t at = 0; at < size; at += LANES) heads[at / PANEL * rows + row][at / LANES % 2] = load_some(query + at, size - at);
    }
    sweep(t, 0, heads, scores);
    for (int64_t row = 0; row < rows; row++) totals[row] = weigh(t, scores, row);
    memset(heads, 0, parts * rows * sizeof(line));
    sweep(t, 1, heads, scores);
    for (int64_t row = 0; row < rows; row++) {
        float *own = out + (token_of(t, row) * t->layer->heads + head_of(t, row)) * size;
        for (int64_t at = 0; at < size; at += LANES) store_some(own + at, size - at, heads[at / PANEL * rows + row][at / LANES % 2] / totals[row]);
    }
}

// Floats of scratch space for each thread.
static int64_t attention_room(const struct attention *a, const struct token *tokens, int64_t count) {
    int64_t longest = 0;
    for (int64_t index = 0; index < count; index++) longest = most(longest, tokens[index].position + 1);
    return most(QUERIES_TOGETHER, a->heads / a->key_heads) * (parts_of(a->size, PANEL) + parts_of(longest, PANEL)) * PANEL;
}

// Every thread of the team calls it, with `room` of its own.
static void attend_all(
    const struct attention *a, const struct token *tokens, int64_t count, const float *queries, int64_t stride,
    float *out, float *room
) {
    const int64_t group = a->heads / a->key_heads, together = most(1, QUERIES_TOGETHER / group);
    int32_t starts[count + 1], runs = 0;
    for (int64_t index = 0; index < count; index += least(together, tokens[index].left)) starts[runs++] = index;
    // A slot's heads are read in a row where that leaves every thread some work, since memory is fastest so.
    const int64_t most_heads = parts_of(a->key_heads, parts_of(omp_get_num_threads(), most(1, runs)));
#pragma omp for schedule(dynamic) collapse(2)
    for (int64_t head = 0; head < a->key_heads; head++)
        for (int64_t run = 0; run < runs; run++) {
            const int64_t index = starts[run], length = least(together, tokens[index].left);
            const int64_t heads = least(most_heads, together / length);
            if (head % heads) continue;
            struct task task = {a, tokens + index, length, head, least(heads, a->key_heads - head), group};
            attend(&task, queries + index * stride, stride, out + index * a->heads * a->size, (line *)room);
        }
}
