/* A row of logits that may be only estimates, each within a known distance of the exact one. */
#pragma once

#include "linear.h"

typedef struct {
    float *values;
    int width;
    const Head *head; /* NULL when the values are exact, and are never written */
    const float *input;
    float input_length;
    char *is_exact; /* for each panel */
} Logits;

/* No exact logit of the vector from `first` on is larger. */
INLINE Vector ceilings(const Logits *logits, int first) {
    Vector values = load_some(logits->values + first, logits->width - first, -INFINITY);
    if (!logits->head) return values;
    values += logits->head->exact.cap * 0x1p-20f; /* a cap only narrows a gap, but it rounds */
    return values + load(logits->head->error_bounds + first) * logits->input_length;
}

/* The very bits that a product with the whole head gives. They replace the estimates. */
INLINE Vector exact_logits(const Logits *logits, int first) {
    int panel = first / PANEL_WIDTH;
    if (logits->head && !logits->is_exact[panel]) {
        logits->is_exact[panel] = 1;
        Product product = {.matrix = &logits->head->exact, .input = logits->input,
                           .output = logits->values, .num_rows = 1, .first_panel = panel, .rows_per_task = 1};
        multiply_panel(&product, 0, 0);
    }
    return load_some(logits->values + first, logits->width - first, -INFINITY);
}
