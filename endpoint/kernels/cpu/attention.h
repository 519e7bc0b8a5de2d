// Attention that reads keys and values where they lie in the pool.
#pragma once
#include <math.h>
#include <string.h>

#include "vectors.h"

// This many tokens of one sequence share each block of keys while it is in the first-level cache.
enum { TOKENS_TOGETHER = 8, VALUES_TOGETHER = 32 };

// The query heads of a few neighbouring tokens that read one key/value head.
struct attention {
    int64_t tokens, group, size, window;
    float scale, cap;
    const float *sinks;
    // Of the first token. Its history is slots[0] to slots[position].
    int64_t position;
    const int64_t *slots;
    const float *queries, *keys, *values;
    float *out;
    int64_t token_stride, out_stride, slot_stride;
};

// Floats of scratch space for each query, for a history of this length.
INLINE int64_t score_room(int64_t length) { return parts_of(length, LANES) * LANES; }

INLINE int64_t earliest(const struct attention *a, int64_t token) {
    return a->window ? most(0, a->position + token + 1 - a->window) : 0;
}

INLINE void fetch_head(const struct attention *a, const float *store, int64_t index) {
    const float *head = store + a->slots[least(index, a->position + a->tokens - 1)] * a->slot_stride;
    for (int64_t at = 0; at < a->size; at += 16) __builtin_prefetch(head + at, 0, 2);
}

static void score(const struct attention *a, float *scores, int64_t room) {
    const int64_t last = a->position + a->tokens - 1;
    for (int64_t start = earliest(a, 0) / LANES * LANES; start <= last; start += LANES) {
        const float *keys[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            keys[lane] = a->keys + a->slots[least(start + lane, last)] * a->slot_stride;
            fetch_head(a, a->keys, start + lane + 32);
        }
        ints index = lane_numbers() + (int32_t)start;
        for (int64_t token = 0; token < a->tokens; token++) {
            ints seen = (index >= (int32_t)earliest(a, token)) & (index <= (int32_t)(a->position + token));
            for (int64_t head = 0; head < a->group; head++) {
                const float *query = a->queries + token * a->token_stride + head * a->size;
                floats parts[LANES];
                UNROLLED for (int lane = 0; lane < LANES; lane++) parts[lane] = all(0);
                int64_t at = 0;
                for (; at + LANES <= a->size; at += LANES)
                    UNROLLED for (int lane = 0; lane < LANES; lane++) parts[lane] += AT(query + at) * AT(keys[lane] + at);
                floats found = totals(parts);
                for (; at < a->size; at++)
                    for (int lane = 0; lane < LANES; lane++) found[lane] += query[at] * keys[lane][at];
                found *= a->scale;
                if (a->cap) found = a->cap - 2 * a->cap / (exponential(found * (2 / a->cap)) + 1);
                float *own = scores + (token * a->group + head) * room;
                AT(own + start) = choose(seen, found, all(-INFINITY));
            }
        }
    }
}

// A sink is one more score, whose value is zero.
static void softmax(float *scores, int64_t start, int64_t end, float sink) {
    floats peaks = all(-INFINITY), sums = all(0);
    for (int64_t at = start; at < end; at += LANES) peaks = choose(AT(scores + at) > peaks, AT(scores + at), peaks);
    float peak = sink;
    for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int64_t at = start; at < end; at += LANES) sums += AT(scores + at) = exponential(AT(scores + at) - peak);
    float share = 1 / (total(sums) + expf(sink - peak));
    for (int64_t at = start; at < end; at += LANES) AT(scores + at) *= share;
}

INLINE void blend(int vectors, float *out, const float *shares, const float **values, int64_t count, int64_t at) {
    floats sums[8];
    UNROLLED for (int i = 0; i < vectors; i++) sums[i] = AT(out + at + i * LANES);
    for (int64_t index = 0; index < count; index++)
        UNROLLED for (int i = 0; i < vectors; i++) sums[i] += shares[index] * AT(values[index] + at + i * LANES);
    UNROLLED for (int i = 0; i < vectors; i++) AT(out + at + i * LANES) = sums[i];
}

static void blend_values(const struct attention *a, const float *scores, int64_t room) {
    const int64_t length = a->position + a->tokens;
    for (int64_t start = earliest(a, 0); start < length; start += VALUES_TOGETHER) {
        const float *values[VALUES_TOGETHER];
        for (int64_t index = start; index < least(start + VALUES_TOGETHER, length); index++) {
            values[index - start] = a->values + a->slots[index] * a->slot_stride;
            fetch_head(a, a->values, index + VALUES_TOGETHER);
        }
        for (int64_t token = 0; token < a->tokens; token++) {
            // A later token's value is left out, not given a share of zero, since it may be NaN.
            int64_t from = most(start, earliest(a, token));
            int64_t count = least(start + VALUES_TOGETHER, a->position + token + 1) - from;
            for (int64_t head = 0; count > 0 && head < a->group; head++) {
                const float *shares = scores + (token * a->group + head) * room + from, **seen = values + (from - start);
                float *out = a->out + token * a->out_stride + head * a->size;
                int64_t at = 0;
                for (; at + 8 * LANES <= a->size; at += 8 * LANES) blend(8, out, shares, seen, count, at);
                for (; at + 4 * LANES <= a->size; at += 4 * LANES) blend(4, out, shares, seen, count, at);
                for (; at + LANES <= a->size; at += LANES) blend(1, out, shares, seen, count, at);
                for (; at < a->size; at++)
                    for (int64_t index = 0; index < count; index++) out[at] = fmaf(shares[index], seen[index][at], out[at]);
            }
        }
    }
}

static void attend(const struct attention *a, float *scores) {
    const int64_t room = score_room(a->position + a->tokens);
    score(a, scores, room);
    for (int64_t token = 0; token < a->tokens; token++) {
        memset(a->out + token * a->out_stride, 0, a->group * a->size * sizeof(float));
        for (int64_t head = 0; head < a->group; head++)
            softmax(
                scores + (token * a->group + head) * room, earliest(a, token) / LANES * LANES, a->position + token + 1,
                a->sinks ? a->sinks[head] : -INFINITY
            );
    }
    blend_values(a, scores, room);
}

// A sequence's tokens are neighbours, and nothing is padded.
struct token {
    int64_t position, before, left;
    const int64_t *slots;
};

struct attention_layer {
    // [slot, head, dimension]
    float *keys, *values;
    const float *sinks;
    int64_t heads, key_heads, size, window;
    double scale, cap;
};

static void remember(const struct attention_layer *l, const struct token *token, const float *keys, const float *values) {
    const int64_t width = l->key_heads * l->size, slot = token->slots[token->position];
    memcpy(l->keys + slot * width, keys, width * sizeof(float));
    memcpy(l->values + slot * width, values, width * sizeof(float));
}

// Floats of scratch space for each thread.
static int64_t attention_room(const struct attention_layer *l, const struct token *tokens, int64_t count) {
    int64_t longest = 0;
    for (int64_t index = 0; index < count; index++) longest = most(longest, tokens[index].position + 1);
    return TOKENS_TOGETHER * l->heads / l->key_heads * score_room(longest);
}

// Every thread of the team calls it, with `scores` of its own. The tokens' queries are `stride` apart.
static void attend_all(
    const struct attention_layer *l, const struct token *tokens, int64_t count, const float *queries, int64_t stride,
    float *out, float *scores
) {
    const int64_t size = l->size, group = l->heads / l->key_heads;
#pragma omp for schedule(dynamic) collapse(2)
    for (int64_t head = 0; head < l->key_heads; head++)
        for (int64_t index = 0; index < count; index++) {
            const struct token *token = tokens + index;
            if (token->before && token->left % TOKENS_TOGETHER) continue;
            struct attention attention = {
                .tokens = (token->left - 1) % TOKENS_TOGETHER + 1,
                .group = group, .size = size, .window = l->window, .scale = l->scale, .cap = l->cap,
                .sinks = l->sinks ? l->sinks + head * group : 0, .position = token->position, .slots = token->slots,
                .queries = queries + index * stride + head * group * size, .token_stride = stride,
                .out = out + (index * l->heads + head * group) * size, .out_stride = l->heads * size,
                .keys = l->keys + head * size, .values = l->values + head * size, .slot_stride = l->key_heads * size,
            };
            attend(&attention, scores);
        }
}
