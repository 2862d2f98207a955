/* Grouped-query attention over the paged cache.
 *
 * A task is one tile of queries that share a sequence and a KV head. It covers every key that any
 * of them sees. Keys hidden from a query get a weight of exactly zero, which changes no sum.
 */
#pragma once

#include "paged_cache.h"
#include "tile.h"

/* Query q of a KV head is head q % group of row q / group. */
typedef struct {
    int kv_head, first_query, num_queries;
} QueryTile;

typedef struct {
    const Pass *pass;
    QueryTile *tiles;
    int score_stride;
    float *scores; /* [thread][query][score_stride] */
} Attending;

typedef struct {
    int first, end;
} KeyRange;

/* Keys or values of one block, a panel wide. */
typedef struct {
    Format format;
    const char *data;
    const char *upcoming[2]; /* prefetched in order and side by side, for panel.h's reason */
    int stride, depth;
} Slice;

INLINE void accumulate_fixed(Tile tile, const float *input, size_t input_stride, Slice slice,
                             const int num_rows, const Format format) {
    const size_t size = bytes_of(format);
    Tile sums;
    copy_rows(sums, tile, num_rows);
    for (size_t k = 0; k < (size_t)slice.depth; k++) {
        for (size_t line = 0; line < PANEL_WIDTH * size; line += CACHE_LINE)
            for (int stream = 0; stream < 2; stream++)
                __builtin_prefetch(slice.upcoming[stream] + k * PANEL_WIDTH * size + line);
        add_input(sums, input + k, input_stride, slice.data + k * slice.stride * size, num_rows, format);
    }
    copy_rows(tile, sums, num_rows);
}

/* tile += input x slice, for 1 to TILE_ROWS rows. */
KERNEL void accumulate(Tile tile, const float *input, size_t input_stride, const Slice *slice,
                       int num_rows) {
#define ACCUMULATE(rows)                                                                   \
    slice->format == FP16 ? accumulate_fixed(tile, input, input_stride, *slice, rows, FP16) \
                          : accumulate_fixed(tile, input, input_stride, *slice, rows, FP32)
    FIX_ROWS(ACCUMULATE)
#undef ACCUMULATE
}

INLINE int group_size(const Pass *pass) {
    return pass->layer->attention.num_heads / pass->layer->attention.num_kv_heads;
}

/* Gives their number. */
INLINE int plan_tiles(const Attending *job) {
    const Pass *pass = job->pass;
    const Batch *batch = pass->batch;
    int first = 0, num_tiles = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->num_spans; span++) {
        int end = first + span->num_rows * group_size(pass);
        for (int kv_head = 0; kv_head < pass->layer->attention.num_kv_heads; kv_head++)
            for (int query = first, count; query < end; query += count) {
                count = next_tile_rows(end - query);
                if (is_needed(pass, (query + count - 1) / group_size(pass)))
                    job->tiles[num_tiles++] = (QueryTile){kv_head, query, count};
            }
        first = end;
    }
    return num_tiles;
}

INLINE KeyRange visible_keys(const Pass *pass, int query) {
    const Row *row = &pass->rows[query / group_size(pass)];
    const Attention *attention = &pass->layer->attention;
    return (KeyRange){attention->window ? max(0, row->place + 1 - attention->window) : 0,
                      attention->causal ? row->place + 1 : row->span->start + row->span->num_rows};
}

INLINE float scale_of_scores(const Pass *pass, const Row *row) {
    const Attention *attention = &pass->layer->attention;
    const Rope *rope = &pass->decoder->ropes[max(0, attention->rope)];
    if (attention->rope < 0 || !rope->query_growth) return attention->scale;
    int position = row->span->position + row->place - row->span->start;
    return attention->scale * (1 + rope->query_growth * log1pf(position / rope->trained_positions));
}

INLINE void score_keys(const Attending *job, QueryTile tile, const int32_t *blocks,
                       KeyRange keys, const float *queries, float *scores) {
    const Pass *pass = job->pass;
    int head_dim = pass->layer->attention.head_dim, first_block = keys.first / BLOCK_SIZE;
    int last_block = (keys.end - 1) / BLOCK_SIZE;
    Slice slice = {pass->decoder->cache_format, .stride = BLOCK_SIZE, .depth = head_dim};
    size_t size = bytes_of(slice.format);
    for (int key = first_block * BLOCK_SIZE; key < keys.end; key += PANEL_WIDTH) {
        int block = key / BLOCK_SIZE, token = key % BLOCK_SIZE;
        const char *next = keys_of(pass, blocks[min(block + 1, last_block)], tile.kv_head);
        slice.data = keys_of(pass, blocks[block], tile.kv_head) + token * size;
        slice.upcoming[0] = next + token * head_dim * size;
        slice.upcoming[1] = values_of(pass, blocks[block], tile.kv_head) + token * head_dim * size;
        Tile sums;
        clear(sums);
        accumulate(sums, queries, head_dim, &slice, tile.num_queries);
        for (int i = 0; i < tile.num_queries; i++)
            memcpy(scores + i * job->score_stride + key, sums[i], sizeof sums[i]);
    }
}

/* Turns the scores of `covered` into softmax numerators, and returns the denominator. */
INLINE float weigh_keys(float *scores, KeyRange covered, KeyRange visible, float scale) {
    int first = covered.first / LANES * LANES, end = round_up(covered.end, LANES);
    for (int key = first; key < visible.first; key++) scores[key] = -INFINITY;
    for (int key = visible.end; key < end; key++) scores[key] = -INFINITY;

    Vector largest = broadcast(-INFINITY), total = broadcast(0.f);
    for (int key = first; key < end; key += LANES) largest = larger(load(scores + key), largest);
    float peak = max_of_lanes(largest);
    for (int key = first; key < end; key += LANES) {
        Vector weight = exponential((load(scores + key) - peak) * scale);
        store(scores + key, weight);
        total += weight;
    }
    return sum_of_lanes(total);
}

INLINE void mix_values(const Attending *job, QueryTile tile, const int32_t *blocks,
                       KeyRange keys, const float *weights, Tile *sums) {
    const Pass *pass = job->pass;
    int width = pass->layer->attention.padded_head_dim, last_block = (keys.end - 1) / BLOCK_SIZE;
    Slice slice = {pass->decoder->cache_format, .stride = width};
    size_t size = bytes_of(slice.format);
    for (int key = keys.first; key < keys.end; key += slice.depth) {
        int block = key / BLOCK_SIZE, token = key % BLOCK_SIZE;
        const char *values = values_of(pass, blocks[block], tile.kv_head) + token * width * size;
        const char *next = values_of(pass, blocks[min(block + 1, last_block)], tile.kv_head);
        slice.depth = min(BLOCK_SIZE - token, keys.end - key);
        for (int column = 0; column < width; column += PANEL_WIDTH) {
            slice.data = values + column * size;
            slice.upcoming[0] = slice.upcoming[1] = next + column * BLOCK_SIZE * size;
            accumulate(sums[column / PANEL_WIDTH], weights + key, job->score_stride, &slice,
                       tile.num_queries);
        }
    }
}

KERNEL void attend_tile(const void *argument, int task, int thread) {
    const Attending *job = argument;
    const Pass *pass = job->pass;
    const Attention *attention = &pass->layer->attention;
    QueryTile tile = job->tiles[task];
    int group = group_size(pass), head_dim = attention->head_dim;
    const int32_t *blocks = blocks_of(pass, tile.first_query / group);
    KeyRange keys = {visible_keys(pass, tile.first_query).first,
                     visible_keys(pass, tile.first_query + tile.num_queries - 1).end};

    float queries[TILE_ROWS * head_dim], totals[TILE_ROWS], *outputs[TILE_ROWS], *gates[TILE_ROWS];
    for (int i = 0; i < tile.num_queries; i++) {
        size_t row = (tile.first_query + i) / group;
        int head = tile.kv_head * group + (tile.first_query + i) % group;
        position_head(pass, row, head_of(pass, row, head), attention->query_norm, queries + i * head_dim);
        outputs[i] = pass->mixed + (row * attention->num_heads + head) * head_dim;
        gates[i] = head_of(pass, row + 1, head - attention->num_heads); /* they end the row */
    }

    float *scores = job->scores + (size_t)thread * TILE_ROWS * job->score_stride;
    score_keys(job, tile, blocks, keys, queries, scores);
    for (int i = 0, query = tile.first_query; i < tile.num_queries; i++, query++)
        totals[i] = weigh_keys(scores + i * job->score_stride, keys, visible_keys(pass, query),
                               scale_of_scores(pass, &pass->rows[query / group]));

    int num_panels = attention->padded_head_dim / PANEL_WIDTH;
    Tile sums[num_panels];
    for (int panel = 0; panel < num_panels; panel++) clear(sums[panel]);
    mix_values(job, tile, blocks, keys, scores, sums);
    for (int i = 0; i < tile.num_queries; i++)
        for (int d = 0; d < head_dim; d += LANES) {
            Vector mixed = sums[d / PANEL_WIDTH][i][d / LANES % 2] / totals[i];
            if (attention->has_gate) mixed = times_sigmoid(mixed, load_some(gates[i] + d, head_dim - d, 0));
            store_some(outputs[i] + d, mixed, head_dim - d);
        }
}

KERNEL void attend(Pool *pool, const Attending *job) {
    if (job->pass->layer->attention.owns_cache) cache_keys_and_values(pool, job->pass);
    parallel_for(pool, plan_tiles(job), attend_tile, job);
}
