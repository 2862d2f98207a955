/* Reading one panel of a matrix of codes.
 *
 * An output's 32 codes of a group are eight quads, and fill as many 32-bit words as a code has
 * bits, as find_piece says. Word w of every group lies in stream w, as [panel][group][output].
 *
 * A lane is an output, so no sum crosses lanes, and codes are unpacked once for a tile of rows.
 */
#pragma once

#include "group_rounding.h"

#define QUADS_PER_GROUP (GROUP_SIZE / 4)
#define GROUPS_AHEAD (1024 / (4 * PANEL_WIDTH)) /* to prefetch */

INLINE Integers read_quad(const char *words, size_t stream_bytes, int quad, const Format format) {
    Bits codes = {0};
    UNROLLED for (int number = 0; number < MAX_PIECES; number++) {
        Piece piece = find_piece(bits_of_code(format), quad, number);
        if (piece.mask) codes |= (Bits)load(words + piece.word * stream_bytes) >> piece.shift & piece.mask;
    }
    return format == CODES_TABLE ? look_up(CODE_TABLE, (Integers)codes) : (Integers)codes;
}

/* `group` counts through all panels, and `part` through all their parts. A super-group's fp16s are
 * widened at its first group, and kept in `widened` for the others. */
INLINE void read_factors(Vector values[2], Vector widened[2], Factors factors, size_t group,
                         size_t part) {
    if (!factors.multipliers || group % GROUPS_PER_SUPER == 0) {
        size_t owner = factors.multipliers ? group / GROUPS_PER_SUPER : group;
        const uint16_t *halves = factors.halves + owner * PANEL_WIDTH;
        __builtin_prefetch(halves + GROUPS_AHEAD * PANEL_WIDTH);
        for (int half = 0; half < 2; half++) widened[half] = widen_halves(halves + half * LANES);
    }
    for (int half = 0; half < 2; half++) values[half] = widened[half];
    if (!factors.multipliers) return;
    const int8_t *multipliers = factors.multipliers + part * PANEL_WIDTH;
    __builtin_prefetch(multipliers + 2 * GROUPS_AHEAD * PANEL_WIDTH);
    for (int half = 0; half < 2; half++)
        values[half] *= __builtin_convertvector(widen_bytes(multipliers + half * LANES), Vector);
}

/* The products of one part's codes, less their centre, and its inputs. They are exact. */
INLINE void multiply_part(Integers products[][2], const char *words, size_t stream_bytes,
                          const Group *rows, int part, const int num_rows, const Format format) {
    const int num_quads = QUADS_PER_GROUP / count_parts(format), is_signed = has_signed_codes(format);
    UNROLLED for (int row = 0; row < num_rows; row++)
        if (centre_of(format)) products[row][0] = products[row][1] = (Integers)broadcast_word(rows[row].starts[part]);
    UNROLLED for (int quad = part * num_quads; quad < (part + 1) * num_quads; quad++) {
        Integers codes[2];
        UNROLLED for (int half = 0; half < 2; half++)
            codes[half] = read_quad(words + half * sizeof(Vector), stream_bytes, quad, format);
        UNROLLED for (int row = 0; row < num_rows; row++) {
            Integers x = (Integers)broadcast_word(rows[row].inputs + 4 * quad);
            UNROLLED for (int half = 0; half < 2; half++) {
                Integers *partial = &products[row][half];
                *partial = is_signed ? add_signed_quads(codes[half], x, *partial)
                                     : add_quads(codes[half], x, *partial);
                KEEP_IN_REGISTER(*partial);
            }
        }
    }
    UNROLLED for (int row = 0; !is_signed && row < num_rows; row++)
        UNROLLED for (int half = 0; half < 2; half++)
            products[row][half] = finish_quads(products[row][half]);
}

INLINE void sum_groups_fixed(Tile tile, const Matrix *matrix, int panel, const Group *rows,
                             const int num_rows, const Format format) {
    const size_t num_groups = count_groups(matrix), stream_bytes = matrix->stream_bytes;
    const size_t group_bytes = 2 * sizeof(Vector), num_parts = count_parts(format);
    Tile sums = {0};
    Vector scales[2] = {0}, offsets[2] = {0};
    for (size_t group = panel * num_groups; group < (panel + 1) * num_groups; group++) {
        const char *words = matrix->weights + group * group_bytes;
        UNROLLED for (int stream = 0; stream < bits_of_code(format); stream++)
            for (size_t line = 0; line < group_bytes; line += CACHE_LINE)
                __builtin_prefetch(words + stream * stream_bytes + GROUPS_AHEAD * group_bytes + line);

        Vector factors[2];
        UNROLLED for (size_t part = 0; part < num_parts; part++) {
            Integers products[TILE_ROWS][2] = {0};
            multiply_part(products, words, stream_bytes, rows, part, num_rows, format);
            read_factors(factors, scales, matrix->scales, group, group * num_parts + part);
            UNROLLED for (int row = 0; row < num_rows; row++)
                UNROLLED for (int half = 0; half < 2; half++) {
                    Vector product = multiply_add(__builtin_convertvector(products[row][half], Vector),
                                                  broadcast(rows[row].step),
                                                  broadcast(rows[row].shifts[part]));
                    sums[row][half] = multiply_add(product, factors[half], sums[row][half]);
                }
        }
        if ((format == CODES_4 || format == CODES_5) && matrix->offsets.halves) {
            read_factors(factors, offsets, matrix->offsets, group, group);
            add_weighted(sums, &rows->total, sizeof(Group) / sizeof(float), factors, num_rows);
        }
        rows += num_rows;
    }
    copy_rows(tile, sums, num_rows);
}

/* tile = rows x panel, for 1 to TILE_ROWS rows. */
KERNEL void sum_groups(Tile tile, const Matrix *matrix, int panel, const Group *rows, int num_rows) {
#define SUM(count)                                                                            \
    switch (matrix->format) {                                                                 \
    case CODES_4: sum_groups_fixed(tile, matrix, panel, rows, count, CODES_4); break;         \
    case CODES_5: sum_groups_fixed(tile, matrix, panel, rows, count, CODES_5); break;         \
    case CODES_6: sum_groups_fixed(tile, matrix, panel, rows, count, CODES_6); break;         \
    case CODES_8: sum_groups_fixed(tile, matrix, panel, rows, count, CODES_8); break;         \
    default: sum_groups_fixed(tile, matrix, panel, rows, count, CODES_TABLE);                 \
    }
    FIX_ROWS(SUM)
#undef SUM
}
