// The entry points: a product, attention, all the decoder blocks of a model in one call, and the delta rule.
// The structures are mirrored in structures.py. Sizes are checked before they get here.
// Those that return a number give 0, or 1 if memory ran out before anything was done.
#include <stdlib.h>

#include "attention.h"
#include "matmul.h"

enum { QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, PROJECTIONS };

struct norm {
    const float *weights;
    double epsilon;
};

struct block {
    // Where KEY and VALUE are null, QUERY gives all three. Where UP is, GATE gives both.
    const struct matrix *projections[PROJECTIONS];
    struct norm attention_norm, mlp_norm, query_norm, key_norm;
    struct attention attention;
    int64_t rotates;
    double residual_scale;
};

struct pass {
    const struct block *blocks;
    const struct token *tokens;
    float *hidden;
    const float *cos, *sin;
    int64_t block_count, count, rotary_size;
    struct adapters adapters;
    // The pass of the wanted tokens alone, and their places in this one. The last block goes on with only those.
    struct pass *ending;
    const int64_t *wanted;
};

struct scratch {
    // `wide` holds the queries, keys and values, and then the gate's and the up projection's results.
    float *narrow, *wide, *scores;
    struct rounded *rounded;
};

static float *floats_for(int64_t count) { return aligned_alloc(64, (count / 16 + 1) * 64); }

static int64_t rounded_room(int64_t inputs) { return inputs / CODE_BLOCK * sizeof(struct rounded) / sizeof(float); }

static void normalize(const struct norm *norm, const float *x, float *out, int64_t size) {
    floats squares = all(0);
    for (int64_t at = 0; at < size; at += LANES) squares += load_some(x + at, size - at) * load_some(x + at, size - at);
    float factor = 1 / sqrtf(total(squares) / size + (float)norm->epsilon);
    for (int64_t at = 0; at < size; at += LANES)
        store_some(out + at, size - at, load_some(x + at, size - at) * factor * load_some(norm->weights + at, size - at));
}

static void normalize_tokens(const struct norm *norm, const struct pass *pass, float *out, int64_t width) {
#pragma omp for schedule(static)
    for (int64_t token = 0; token < pass->count; token++)
        normalize(norm, pass->hidden + token * width, out + token * width, width);
}

static void rotate(float *head, int64_t size, const float *cos, const float *sin) {
    for (int64_t at = 0, half = size / 2; at < half; at += LANES) {
        const int64_t left = half - at, twin = half + at;
        floats first = load_some(head + at, left), second = load_some(head + twin, left);
        store_some(head + at, left, first * load_some(cos + at, left) - second * load_some(sin + at, left));
        store_some(head + twin, left, second * load_some(cos + twin, left) + first * load_some(sin + twin, left));
    }
}

// The block's projections from `first` to `last`, side by side.
static void project_all(const struct pass *pass, const struct block *b, int first, int last, struct scratch s, struct target to) {
    const int count = b->projections[last] ? last - first + 1 : 1;
    const struct rows in = {s.narrow, pass->count, s.rounded};
    project(b->projections + first, count, in, to, &pass->adapters, (b - pass->blocks) * PROJECTIONS + first);
}

static void run_block(const struct pass *pass, const struct block *b, struct scratch s) {
    const struct attention *a = &b->attention;
    const int64_t width = b->projections[QUERY]->inputs, inner = b->projections[DOWN]->inputs;
    const int64_t stride = (a->heads + 2 * a->key_heads) * a->size, turned = pass->rotary_size;
    const struct target residual = {pass->hidden, width, b->residual_scale};

    normalize_tokens(&b->attention_norm, pass, s.narrow, width);
    project_all(pass, b, QUERY, VALUE, s, (struct target){s.wide, stride});
#pragma omp for schedule(static)
    for (int64_t token = 0; token < pass->count; token++) {
        float *head = s.wide + token * stride;
        for (int64_t number = 0; number < a->heads + a->key_heads; number++, head += a->size) {
            const struct norm *norm = number < a->heads ? &b->query_norm : &b->key_norm;
            if (norm->weights) normalize(norm, head, head, a->size);
            if (b->rotates) rotate(head, turned, pass->cos + token * turned, pass->sin + token * turned);
        }
        remember(a, pass->tokens + token, head - a->key_heads * a->size, head);
    }
    if (pass->ending && b == pass->blocks + pass->block_count - 1) {
#pragma omp single
        for (int64_t row = 0; row < pass->ending->count; row++) {
            memmove(pass->hidden + row * width, pass->hidden + pass->wanted[row] * width, width * sizeof(float));
            memmove(s.wide + row * stride, s.wide + pass->wanted[row] * stride, stride * sizeof(float));
        }
        pass = pass->ending;
    }
    attend_all(a, pass->tokens, pass->count, s.wide, stride, s.narrow, s.scores);
    project_all(pass, b, OUTPUT, OUTPUT, s, residual);

    normalize_tokens(&b->mlp_norm, pass, s.narrow, width);
    project_all(pass, b, GATE, UP, s, (struct target){s.wide, 2 * inner});
#pragma omp for schedule(static)
    for (int64_t token = 0; token < pass->count; token++)
        for (int64_t at = 0; at < inner; at += LANES) {
            const float *own = s.wide + token * 2 * inner + at;
            floats gate = load_some(own, inner - at), up = load_some(own + inner, inner - at);
            store_some(s.narrow + token * inner + at, inner - at, gate / (1.0f + exponential(-gate)) * up);
        }
    project_all(pass, b, DOWN, DOWN, s, residual);
}

// Updates pass->hidden and the pool.
int run_blocks(struct pass *pass, int threads) {
    int64_t narrow = 0, wide = 0, scores = 0;
    for (const struct block *b = pass->blocks; b < pass->blocks + pass->block_count; b++) {
        const struct attention *a = &b->attention;
        const int64_t inner = b->projections[DOWN]->inputs;
        narrow = most(most(narrow, inner), most(b->projections[QUERY]->inputs, a->heads * a->size));
        wide = most(wide, most(2 * inner, (a->heads + 2 * a->key_heads) * a->size));
        scores = most(scores, attention_room(a, pass->tokens, pass->count));
    }
    float *memory = floats_for(threads * scores + pass->count * (narrow + wide + 3 * pass->adapters.most_rank + rounded_room(narrow)));
    if (!memory) return 1;
    float *shared = memory + threads * scores;
    pass->adapters.low_rank = shared + pass->count * (narrow + wide);
    if (pass->ending) pass->ending->adapters.low_rank = pass->adapters.low_rank;
    struct rounded *rounded = (struct rounded *)(pass->adapters.low_rank + 3 * pass->count * pass->adapters.most_rank);
#pragma omp parallel num_threads(threads)
    for (const struct block *b = pass->blocks; b < pass->blocks + pass->block_count; b++)
        run_block(pass, b, (struct scratch){shared, shared + pass->count * narrow, memory + omp_get_thread_num() * scores, rounded});
    free(memory);
    return 0;
}

int run_product(const struct matrix *m, const float *x, float *out, int64_t rows, struct adapters *adapters, int threads) {
    if (!(adapters->low_rank = floats_for(rows * (adapters->most_rank + rounded_room(m->inputs))))) return 1;
    const struct rows in = {x, rows, (struct rounded *)(adapters->low_rank + rows * adapters->most_rank)};
#pragma omp parallel num_threads(threads)
    project(&m, 1, in, (struct target){out, m->outputs}, adapters, 0);
    free(adapters->low_rank);
    return 0;
}

// `keys` and `values` are null if the pool has them already.
int run_attention(
    const struct attention *a, const struct token *tokens, int64_t count, const float *queries, const float *keys,
    const float *values, float *out, int threads
) {
    const int64_t room = attention_room(a, tokens, count), width = a->key_heads * a->size;
    float *scores = floats_for(threads * room);
    if (!scores) return 1;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t token = 0; token < (keys ? count : 0); token++)
            remember(a, tokens + token, keys + token * width, values + token * width);
        attend_all(a, tokens, count, queries, a->heads * a->size, out, scores + omp_get_thread_num() * room);
    }
    free(scores);
    return 0;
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
