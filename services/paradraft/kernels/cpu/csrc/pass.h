/* A batch on its way through the layers. */
#pragma once

#include "vector.h"

typedef struct {
    const Span *span;
    int place;   /* in its sequence's cache */
    int is_read; /* its final state is */
} Row;

typedef struct {
    const Decoder *decoder;
    const Batch *batch;
    const Layer *layer;
    int is_final; /* nothing but the final states is made of this layer's outputs */
    Row *rows;
    float *rotations; /* [row][rope]: width / 2 cosines, then as many sines */
    float *projected; /* [row][projected_width], by the layer's inputs */
    int projected_width;
    float *mixed; /* [row]: what attention or recurrence makes of that */
} Pass;

INLINE int is_needed(const Pass *pass, int row) { return !pass->is_final || pass->rows[row].is_read; }

/* Where a row's rotations for that RoPE begin. MAX_ROPES gives their size. */
INLINE size_t offset_of_rope(const Decoder *decoder, int rope) {
    size_t offset = 0;
    while (rope--) offset += decoder->ropes[rope].width;
    return offset;
}

KERNEL void locate_rows(const Pass *pass) {
    const Batch *batch = pass->batch;
    Row *row = pass->rows;
    float *rotation = pass->rotations;
    for (const Span *span = batch->spans; span < batch->spans + batch->num_spans; span++)
        for (int i = 0; i < span->num_rows; i++) {
            *row++ = (Row){span, span->start + i, i >= span->num_unread};
            for (const Rope *rope = pass->decoder->ropes; rope < pass->decoder->ropes + MAX_ROPES;
                 rotation += rope++->width)
                for (int pair = 0, half = rope->width / 2; pair < half; pair++) {
                    float angle = (float)(span->position + i) * rope->inverse_frequencies[pair];
                    rotation[pair] = cosf(angle) * rope->magnitude;
                    rotation[half + pair] = sinf(angle) * rope->magnitude;
                }
        }
}
