/* EAGLE's passes, one a token, in one call. ../../drafter/algorithms/eagle3.py is the reference.
 *
 * A pass is so short that Python between its parts would take longer than they do.
 */
#pragma once

#include "decoder.h"
#include "sample.h"

/* Replaces states with the residual stream, and fills pairs with what attention reads. */
INLINE void enter_row(const Chain *chain, int32_t token, float *state, float *pair) {
    int width = chain->decoder->hidden_size;
    for (int i = 0; i < width; i++) {
        uint32_t widened = (uint32_t)chain->embedding[(size_t)token * width + i] << 16;
        memcpy(pair + i, &widened, sizeof widened);
    }
    normalize(pair, chain->token_norm, pair, width, chain->decoder->norm_epsilon);
    normalize(state, chain->state_norm, pair + width, width, chain->decoder->norm_epsilon);
    if (chain->norm_before_residual) memcpy(state, pair + width, width * sizeof(float));
}

/* The drawn column's probability once the draw's noise is in the logits, which it overwrites.
 * The verifier has the same noise, so a token that won by far is likely to win there too. */
INLINE float confidence(const Chain *chain, float *logits, Draw draw, int column) {
    int width = chain->head.num_outputs;
    for (int i = 0; draw.temperature > 0 && i < width; i += LANES) {
        Bits ids = (Bits)load_some(chain->token_ids + i, width - i, 0);
        Vector noise = draw.temperature * gumbel_noise(keyed_uniform(ids, draw));
        store_some(logits + i, load_some(logits + i, width - i, 0) + noise, width - i);
    }
    float peak = logits[argmax(logits, width)];
    Vector total = broadcast(0.f);
    for (int i = 0; i < width; i += LANES)
        total += exponential(load_some(logits + i, width - i, -INFINITY) - peak);
    return expf(logits[column] - peak) / sum_of_lanes(total);
}

/* Keeps only each span's last row of states, and moves the span on to the row after it. */
INLINE void advance(const Chain *chain, Span *spans, int num_spans, float *states, float *normed) {
    size_t width = chain->decoder->hidden_size, end = 0;
    for (int i = 0; i < num_spans; i++) {
        Span span = spans[i];
        float *last = states + ((end += span.num_rows) - 1) * width;
        normalize(last, chain->final_norm, normed + i * width, width, chain->decoder->norm_epsilon);
        memmove(states + i * width, chain->norm_output ? normed + i * width : last,
                width * sizeof(float));
        spans[i] = (Span){1, span.start + span.num_rows, span.position + span.num_rows, {span.tables[0]}};
    }
}

INLINE int has_hope(const Guess *guesses, size_t num_spans, int num_drafts, int num_made,
                    float give_up_below) {
    for (size_t span = 0; span < num_spans; span++) {
        float survival = 1;
        for (int i = 0; i < num_made; i++) survival *= guesses[span * num_drafts + i].chance;
        if (!(survival < give_up_below)) return 1;
    }
    return 0;
}

KERNEL int draft_chain(Pool *pool, const Chain *chain, const Batch *context, float *states,
                       const int32_t *tokens, int num_drafts, const Draw *draws, Guess *guesses,
                       float give_up_below) {
    size_t count = context->num_spans, width = chain->decoder->hidden_size;
    int vocabulary = chain->head.num_outputs;
    Span *spans = malloc(count * sizeof(Span));
    int32_t *drawn = malloc(count * sizeof(int32_t));
    float *inputs = allocate_floats(context->num_rows * 2 * width);
    float *logits = allocate_floats(count * vocabulary);
    int failed = !(spans && drawn && inputs && logits);
    Batch batch = {spans, context->blocks, NULL, count, context->num_rows};
    if (!failed) memcpy(spans, context->spans, count * sizeof(Span));

    int step = 0;
    for (; !failed && step < num_drafts; step++, draws += count) {
        if (step && !has_hope(guesses, count, num_drafts, step, give_up_below)) break;
        for (size_t row = 0; row < (size_t)batch.num_rows; row++)
            enter_row(chain, tokens[row], states + row * width, inputs + row * 2 * width);
        if ((failed = forward(pool, chain->decoder, &batch, states, inputs, NULL, 0, NULL))) break;
        advance(chain, spans, count, states, inputs);
        linear(pool, &chain->head, inputs, logits, count);
        failed = sample(pool, logits, count, vocabulary, chain->token_ids, draws, drawn);
        for (size_t i = 0; !failed && i < count; i++) {
            float chance = confidence(chain, logits + i * vocabulary, draws[i], drawn[i]);
            drawn[i] = chain->token_ids[drawn[i]];
            guesses[i * num_drafts + step] = (Guess){drawn[i], chance};
        }
        tokens = drawn;
        batch.num_rows = count;
    }
    free(spans), free(drawn), free(inputs), free(logits);
    return failed ? -1 : step;
}
