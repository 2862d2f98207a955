/* Grouped-query attention over the paged cache, and its division among threads.
 *
 * A bunch is some queries that share a sequence and a KV head, and so take turns at each segment of
 * keys. If bunches are too few for the threads, each of their segments is a task. The segments'
 * results are added in the same order either way, so the division changes no bit.
 */
#pragma once

#include "segment.h"

#define MAX_BUNCH (8 * TILE_ROWS)

/* Query q of a KV head is head q % group of row q / group. */
typedef struct {
    int kv_head, first_query, num_queries;
} Bunch;

typedef struct {
    const Pass *pass;
    Bunch *bunches;
    char *desks; /* [thread][desk_bytes] */
    size_t desk_bytes;
    int num_bunches, most_queries, most_segments; /* of a bunch */
    char *pieces; /* partials [bunch][segment][query], if segments are tasks */
} Attending;

/* A bunch, as one thread works on it. */
typedef struct {
    Bunch bunch;
    KeyRange keys;
    Query queries[MAX_BUNCH];
    float *heads;
    Partial *sums, *latest;
} Desk;

INLINE size_t bytes_per_desk(int padded_head_dim) { return 3 * MAX_BUNCH * bytes_per_partial(padded_head_dim); }

INLINE Partial *nth(const Pass *pass, void *partials, size_t index) {
    return partial_at(partials, index, pass->layer->attention.padded_head_dim);
}

INLINE int group_size(const Pass *pass) {
    return pass->layer->attention.num_heads / pass->layer->attention.num_kv_heads;
}

INLINE KeyRange visible_keys(const Pass *pass, int query) {
    const Row *row = &pass->rows[query / group_size(pass)];
    const Attention *attention = &pass->layer->attention;
    return (KeyRange){attention->window ? max(0, row->place + 1 - attention->window) : 0,
                      attention->causal ? row->place + 1 : row->span->start + row->span->num_rows};
}

INLINE KeyRange keys_of_bunch(const Pass *pass, Bunch bunch) {
    return (KeyRange){visible_keys(pass, bunch.first_query).first,
                      visible_keys(pass, bunch.first_query + bunch.num_queries - 1).end};
}

INLINE int count_segments(KeyRange keys) { return divide_up(keys.end, SEGMENT_SIZE) - keys.first / SEGMENT_SIZE; }

INLINE float scale_of_scores(const Pass *pass, const Row *row) {
    const Attention *attention = &pass->layer->attention;
    const Rope *rope = &pass->decoder->ropes[max(0, attention->rope)];
    if (attention->rope < 0 || !rope->query_growth) return attention->scale;
    int position = row->span->position + row->place - row->span->start;
    return attention->scale * (1 + rope->query_growth * log1pf(position / rope->trained_positions));
}

INLINE void list_bunches(Attending *job, int size) {
    const Pass *pass = job->pass;
    const Span *spans = pass->batch->spans;
    job->num_bunches = job->most_queries = job->most_segments = 0;
    for (int i = 0, first = 0, end = 0; i < pass->batch->num_spans; i++, first = end) {
        end += spans[i].num_rows * group_size(pass);
        if (pass->is_final) first += spans[i].num_unread * group_size(pass);
        for (int kv_head = 0; kv_head < pass->layer->attention.num_kv_heads; kv_head++)
            for (int query = first; query < end; query += size) {
                Bunch bunch = job->bunches[job->num_bunches++] = (Bunch){kv_head, query, min(size, end - query)};
                job->most_queries = max(job->most_queries, bunch.num_queries);
                job->most_segments = max(job->most_segments, count_segments(keys_of_bunch(pass, bunch)));
            }
    }
}

/* The largest bunches that keep every thread busy. Gives the number of tasks. */
INLINE int divide_attention(Pool *pool, Attending *job) {
    size_t partial_bytes = bytes_per_partial(job->pass->layer->attention.padded_head_dim);
    for (int size = MAX_BUNCH, wanted = TASKS_PER_THREAD * pool_size(pool);; size /= 2) {
        list_bunches(job, size);
        size_t num_pieces = (size_t)job->num_bunches * job->most_segments;
        int splits = job->num_bunches < wanted && job->most_segments > 1 &&
                     num_pieces * job->most_queries * partial_bytes <= SCRATCH_BYTES;
        int num_tasks = splits ? (int)num_pieces : job->num_bunches;
        job->pieces = splits ? pool_scratch(pool) : NULL;
        if (num_tasks >= wanted || size == TILE_ROWS || job->most_queries <= TILE_ROWS) return num_tasks;
    }
}

KERNEL void set_up_desk(Desk *desk, const Attending *job, int bunch, int thread) {
    const Pass *pass = job->pass;
    const Attention *attention = &pass->layer->attention;
    desk->bunch = job->bunches[bunch], desk->keys = keys_of_bunch(pass, desk->bunch);
    desk->sums = (Partial *)(job->desks + thread * job->desk_bytes);
    desk->latest = nth(pass, desk->sums, desk->bunch.num_queries);
    desk->heads = (float *)nth(pass, desk->latest, desk->bunch.num_queries);
    for (int i = 0, group = group_size(pass), width = attention->padded_head_dim; i < desk->bunch.num_queries; i++) {
        int query = desk->bunch.first_query + i, row = query / group;
        float *head = desk->heads + i * width, scale = scale_of_scores(pass, &pass->rows[row]);
        position_head(pass, row, head_of(pass, row, desk->bunch.kv_head * group + query % group), attention->query_norm, head);
        if (pass->decoder->cache_format == INT8) {
            for (int d = attention->head_dim; d < width; d++) head[d] = 0;
            float step = largest_size(head, width) / min(INT16_MAX, INT32_MAX / INT8_MAX / width);
            round_to_shorts(head, 0, width, step);
            scale *= step;
        }
        desk->queries[i] = (Query){visible_keys(pass, query), scale};
        nth(pass, desk->sums, i)->total = 0;
    }
}

/* After a head's last keys come the next head's first, which follow its values in each block. */
INLINE void find_segment(Segment *segment, const Pass *pass, const Desk *desk, int origin) {
    const Attention *attention = &pass->layer->attention;
    const int32_t *blocks = blocks_of(pass, desk->bunch.first_query / group_size(pass));
    int first = desk->keys.first / BLOCK_SIZE, last = (desk->keys.end - 1) / BLOCK_SIZE, head = desk->bunch.kv_head;
    for (int i = 0, block = origin / BLOCK_SIZE; i < SEGMENT_BLOCKS; i++, block++) {
        int own = blocks[max(first, min(block, last))];
        segment->keys[i] = keys_of(pass, own, head), segment->values[i] = values_of(pass, own, head);
        segment->next_keys[i] = origin + SEGMENT_SIZE < desk->keys.end
                                    ? keys_of(pass, blocks[min(block + SEGMENT_BLOCKS, last)], head)
                                    : keys_of(pass, blocks[min(first + i, last)], head + 1);
    }
    segment->head_dim = attention->head_dim, segment->padded_head_dim = attention->padded_head_dim;
    segment->format = pass->decoder->cache_format;
}

/* Segments are numbered from the bunch's first. */
INLINE void read_segment(const Pass *pass, const Desk *desk, int number, Partial *partials) {
    QueryTile tile = {.origin = (desk->keys.first / SEGMENT_SIZE + number) * SEGMENT_SIZE};
    Segment segment;
    find_segment(&segment, pass, desk, tile.origin);
    for (int i = 0; i < desk->bunch.num_queries; i += tile.num_queries) {
        tile.num_queries = next_tile_rows(desk->bunch.num_queries - i);
        tile.queries = desk->queries + i, tile.heads = desk->heads + i * segment.padded_head_dim;
        tile.keys.first = max(0, tile.queries[0].visible.first - tile.origin);
        tile.keys.end = min(SEGMENT_SIZE, tile.queries[tile.num_queries - 1].visible.end - tile.origin);
        if (tile.keys.first < tile.keys.end) attend_segment(&segment, &tile, nth(pass, partials, i));
        else for (int row = i; row < i + tile.num_queries; row++) nth(pass, partials, row)->total = 0;
    }
}

INLINE void write_output(const Pass *pass, int kv_head, size_t query, const Partial *sum) {
    const Attention *attention = &pass->layer->attention;
    size_t row = query / group_size(pass);
    int head = kv_head * group_size(pass) + query % group_size(pass), head_dim = attention->head_dim;
    float *output = pass->mixed + (row * attention->num_heads + head) * head_dim;
    const float *gate = head_of(pass, row + 1, head - attention->num_heads); /* they end the row */
    for (int d = 0; d < head_dim; d += LANES) {
        Vector mixed = load(sum->sums + d) / sum->total;
        if (attention->has_gate) mixed = times_sigmoid(mixed, load_some(gate + d, head_dim - d, 0));
        store_some(output + d, mixed, head_dim - d);
    }
}

INLINE Partial *piece_at(const Attending *job, size_t bunch, int segment) {
    return nth(job->pass, job->pieces, (bunch * job->most_segments + segment) * job->most_queries);
}

KERNEL void make_piece(const void *argument, int task, int thread) {
    const Attending *job = argument;
    int bunch = task / job->most_segments, segment = task % job->most_segments;
    if (segment >= count_segments(keys_of_bunch(job->pass, job->bunches[bunch]))) return;
    Desk desk;
    set_up_desk(&desk, job, bunch, thread);
    read_segment(job->pass, &desk, segment, piece_at(job, bunch, segment));
}

KERNEL void attend_bunch(const void *argument, int bunch, int thread) {
    const Attending *job = argument;
    const Pass *pass = job->pass;
    Desk desk;
    set_up_desk(&desk, job, bunch, thread);
    for (int segment = 0; segment < count_segments(desk.keys); segment++) {
        Partial *latest = job->pieces ? piece_at(job, bunch, segment) : desk.latest;
        if (!job->pieces) read_segment(pass, &desk, segment, latest);
        for (int i = 0; i < desk.bunch.num_queries; i++)
            add_partial(nth(pass, desk.sums, i), nth(pass, latest, i), desk.queries[i].scale,
                        pass->layer->attention.padded_head_dim);
    }
    for (int i = 0; i < desk.bunch.num_queries; i++)
        write_output(pass, desk.bunch.kv_head, desk.bunch.first_query + i, nth(pass, desk.sums, i));
}

KERNEL void attend(Pool *pool, Attending *job) {
    if (job->pass->layer->attention.owns_cache) cache_keys_and_values(pool, job->pass);
    int num_tasks = divide_attention(pool, job);
    if (job->pieces) parallel_for(pool, num_tasks, make_piece, job);
    parallel_for(pool, job->num_bunches, attend_bunch, job);
}
