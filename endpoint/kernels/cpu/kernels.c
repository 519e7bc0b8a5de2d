// The entry points: one product, all the decoder blocks of a Llama-style model in one call, and the delta rule.
// The structures are mirrored in matrix.py and structures.py. Sizes are checked before they get here.
#include <omp.h>
#include <stdlib.h>

#include "attention.h"
#include "matmul.h"

struct lora {
    const struct matrix *down, *up;
    int64_t layout;
};

struct projection {
    const struct matrix *base;
    const struct lora *loras;
    int64_t lora_count;
};

struct norm {
    const float *weights;
    double epsilon;
};

struct block {
    struct projection query, key, value, output, gate, up, down;
    struct norm attention_norm, feed_norm, query_norm, key_norm;
    // [slot, head, dimension]
    float *keys, *values;
    int64_t window;
    double scale;
};

struct model {
    const struct block *blocks;
    int64_t block_count, width, heads, key_heads, head_size, feed_width, most_rank;
};

// A row's tokens are neighbours, and nothing is padded.
struct token {
    int64_t row, position, left_in_row;
    const int64_t *slots;
};

struct pass {
    const struct token *tokens;
    int64_t count;
    float *hidden;
    const float *cos, *sin;
    // For each layout of adapters: [row, rank], 1 where the row's adapter owns the column. Null if none does.
    const float **masks;
    int64_t mask_rows;
};

struct scratch {
    float *normed, *queries, *keys, *values, *attended, *gate, *up, *low_rank, *scores;
};

static void normalize(const struct norm *norm, const float *x, float *out, int64_t size) {
    floats squares = all(0);
    for (int64_t at = 0; at < size; at += LANES) squares += AT(x + at) * AT(x + at);
    float factor = 1 / sqrtf(total(squares) / size + (float)norm->epsilon);
    for (int64_t at = 0; at < size; at += LANES) AT(out + at) = AT(x + at) * factor * AT(norm->weights + at);
}

static void normalize_tokens(const struct norm *norm, const struct pass *pass, float *out, int64_t width) {
#pragma omp for schedule(static)
    for (int64_t token = 0; token < pass->count; token++)
        normalize(norm, pass->hidden + token * width, out + token * width, width);
}

// Normalises each head, where the model does, and turns it by the token's angles.
static void place(const struct norm *norm, float *x, int64_t heads, int64_t size, const float *cos, const float *sin) {
    for (float *head = x; head < x + heads * size; head += size) {
        if (norm->weights) normalize(norm, head, head, size);
        for (int64_t at = 0, twin = size / 2; twin < size; at++, twin++) {
            float first = head[at], second = head[twin];
            head[at] = first * cos[at] - second * sin[at];
            head[twin] = second * cos[twin] + first * sin[twin];
        }
    }
}

static void project(
    const struct projection *projection, const struct pass *pass, const float *x, float *out, int adds, float *low_rank
) {
    multiply(projection->base, x, out, pass->count, adds);
    for (const struct lora *lora = projection->loras; lora < projection->loras + projection->lora_count; lora++) {
        const float *masks = pass->masks[lora->layout];
        const int64_t rank = lora->down->outputs;
        if (!masks) continue;
        multiply(lora->down, x, low_rank, pass->count, 0);
#pragma omp barrier
#pragma omp for schedule(static)
        for (int64_t token = 0; token < pass->count; token++) {
            const float *mask = masks + (pass->mask_rows == 1 ? 0 : pass->tokens[token].row * rank);
            for (int64_t column = 0; column < rank; column++)
                if (!mask[column]) low_rank[token * rank + column] = 0;
        }
        multiply(lora->up, low_rank, out, pass->count, 1);
#pragma omp barrier
    }
}

static void run_attention(const struct model *m, const struct block *b, const struct pass *pass, struct scratch s) {
    const int64_t size = m->head_size, query_width = m->heads * size, key_width = m->key_heads * size;
    const int64_t group = m->heads / m->key_heads;
    normalize_tokens(&b->attention_norm, pass, s.normed, m->width);
    project(&b->query, pass, s.normed, s.queries, 0, s.low_rank);
    project(&b->key, pass, s.normed, s.keys, 0, s.low_rank);
    project(&b->value, pass, s.normed, s.values, 0, s.low_rank);
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t index = 0; index < pass->count; index++) {
        const struct token *token = pass->tokens + index;
        const float *cos = pass->cos + index * size, *sin = pass->sin + index * size;
        int64_t slot = token->slots[token->position];
        place(&b->query_norm, s.queries + index * query_width, m->heads, size, cos, sin);
        place(&b->key_norm, s.keys + index * key_width, m->key_heads, size, cos, sin);
        memcpy(b->keys + slot * key_width, s.keys + index * key_width, key_width * sizeof(float));
        memcpy(b->values + slot * key_width, s.values + index * key_width, key_width * sizeof(float));
    }
#pragma omp for schedule(dynamic) collapse(2)
    for (int64_t head = 0; head < m->key_heads; head++)
        for (int64_t index = 0; index < pass->count; index++) {
            const struct token *token = pass->tokens + index;
            int starts_row = !index || token[-1].row != token->row;
            if (!starts_row && token->left_in_row % TOKENS_TOGETHER) continue;
            int64_t offset = index * query_width + head * group * size;
            struct attention attention = {
                .tokens = (token->left_in_row - 1) % TOKENS_TOGETHER + 1,
                .group = group, .size = size, .window = b->window, .scale = b->scale,
                .position = token->position, .slots = token->slots,
                .queries = s.queries + offset, .out = s.attended + offset, .token_stride = query_width,
                .keys = b->keys + head * size, .values = b->values + head * size, .slot_stride = key_width,
            };
            attend(&attention, s.scores);
        }
    project(&b->output, pass, s.attended, pass->hidden, 1, s.low_rank);
#pragma omp barrier
}

static void run_feed_forward(const struct model *m, const struct block *b, const struct pass *pass, struct scratch s) {
    normalize_tokens(&b->feed_norm, pass, s.normed, m->width);
    project(&b->gate, pass, s.normed, s.gate, 0, s.low_rank);
    project(&b->up, pass, s.normed, s.up, 0, s.low_rank);
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t at = 0; at < pass->count * m->feed_width; at += LANES)
        AT(s.gate + at) = AT(s.gate + at) / (1.0f + exponential(-AT(s.gate + at))) * AT(s.up + at);
    project(&b->down, pass, s.gate, pass->hidden, 1, s.low_rank);
#pragma omp barrier
}

// Updates pass->hidden and the pool. Returns 0, or 1 if memory ran out before anything was done.
int run_blocks(const struct model *m, const struct pass *pass, int threads) {
    int64_t longest = 0, size = 0;
    for (int64_t token = 0; token < pass->count; token++) longest = most(longest, pass->tokens[token].position + 1);
    const int64_t queries = m->heads * m->head_size, keys = m->key_heads * m->head_size;
    const int64_t scores = TOKENS_TOGETHER * m->heads / m->key_heads * score_room(longest);
    const int64_t widths[] = {m->width, queries, keys, keys, queries, m->feed_width, m->feed_width, m->most_rank};
    int64_t starts[9] = {0};
    for (int part = 0; part < 8; part++) starts[part + 1] = size += parts_of(pass->count * widths[part], 16) * 16;
    float *memory = aligned_alloc(64, parts_of(size + threads * scores, 16) * 64);
    if (!memory) return 1;
#pragma omp parallel num_threads(threads)
    {
        struct scratch s = {
            memory, memory + starts[1], memory + starts[2], memory + starts[3], memory + starts[4],
            memory + starts[5], memory + starts[6], memory + starts[7], memory + size + omp_get_thread_num() * scores,
        };
        for (const struct block *block = m->blocks; block < m->blocks + m->block_count; block++) {
            run_attention(m, block, pass, s);
            run_feed_forward(m, block, pass, s);
        }
    }
    free(memory);
    return 0;
}

void run_product(const struct matrix *matrix, const float *x, float *out, int64_t rows, int threads) {
#pragma omp parallel num_threads(threads)
    multiply(matrix, x, out, rows, 0);
}

// One token of the gated delta rule. Each state is [key_size, value_size], small enough to stay in the cache
// between the two passes over it, and is updated in place. `value_size` is a multiple of LANES.
void run_delta_rule(
    float *states, const float *queries, const float *keys, const float *values, const float *decays,
    const float *strengths, float *outputs, int64_t heads, int64_t key_size, int64_t value_size, int threads
) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t head = 0; head < heads; head++) {
        float *state = states + head * key_size * value_size, *output = outputs + head * value_size;
        const float *query = queries + head * key_size, *key = keys + head * key_size;
        const float decay = decays[head];
        float correction[value_size];
        memset(correction, 0, sizeof correction);
        memset(output, 0, sizeof correction);
        // What the state recalls for this key, and then how far that is from the value.
        for (int64_t row = 0; row < key_size; row++)
            for (int64_t at = 0; at < value_size; at += LANES)
                AT(correction + at) += key[row] * AT(state + row * value_size + at);
        for (int64_t at = 0; at < value_size; at += LANES)
            AT(correction + at) = (AT(values + head * value_size + at) - decay * AT(correction + at)) * strengths[head];
        for (int64_t row = 0; row < key_size; row++)
            for (int64_t at = 0; at < value_size; at += LANES) {
                floats updated = decay * AT(state + row * value_size + at) + key[row] * AT(correction + at);
                AT(state + row * value_size + at) = updated;
                AT(output + at) += query[row] * updated;
            }
    }
}

int lanes(void) { return LANES; }
