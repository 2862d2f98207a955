/* Moves the codes and scales of GGUF's blocks to where group_panel.h reads them. None changes. */
#include <math.h>
#include <string.h>

#include "kernels.h"

/* What every type comes down to. */
typedef struct {
    uint8_t codes[GROUP_SIZE];
    uint16_t scale, offset; /* fp16 */
    int8_t scale_multipliers[2], offset_multiplier;
} Weights;

typedef struct {
    const Matrix *matrix;
    const uint8_t *rows;
    size_t row_bytes, panel_width;
    BlockType type;
} Repacking;

static uint16_t half_at(const uint8_t *bytes) { return bytes[0] | bytes[1] << 8; }

/* The first 16 codes are the bytes' low halves. */
static void read_nibbles(Weights *group, const uint8_t *bytes) {
    for (int i = 0; i < 16; i++) {
        group->codes[i] = bytes[i] & 15;
        group->codes[i + 16] = bytes[i] >> 4;
    }
}

/* Each code takes the bits under `mask` from a byte of its own, shifted down by `shift`. */
static void add_bits(Weights *group, const uint8_t *bytes, int shift, uint8_t mask, int place) {
    for (int i = 0; i < GROUP_SIZE; i++) group->codes[i] |= (bytes[i] >> shift & mask) << place;
}

static void read_small_block(Weights *group, const uint8_t *block, int has_offset, int has_fifth) {
    const uint8_t *fifth_bits = block + (has_offset ? 4 : 2);
    group->scale = half_at(block);
    group->offset = half_at(block + 2);
    read_nibbles(group, fifth_bits + (has_fifth ? 4 : 0));
    for (int i = 0; has_fifth && i < GROUP_SIZE; i++)
        group->codes[i] |= (fifth_bits[i / 8] >> i % 8 & 1) << 4;
}

/* Twelve bytes hold six bits of scale and of minimum for eight groups. A minimum is subtracted. */
static void read_k_block(Weights *group, const uint8_t *block, int index, int has_fifth) {
    const uint8_t *packed = block + 4 + index % 4, *fifth_bits = block + 16;
    int scale = index < 4 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
    int minimum = index < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
    *group = (Weights){{0}, half_at(block), half_at(block + 2), {scale}, -minimum};
    add_bits(group, fifth_bits + (has_fifth ? 32 : 0) + index / 2 * 32, index % 2 * 4, 15, 0);
    if (has_fifth) add_bits(group, fifth_bits, index, 1, 4);
}

static void read_q6_k(Weights *group, const uint8_t *block, int index) {
    group->scale = half_at(block + 208);
    memcpy(group->scale_multipliers, block + 192 + 2 * index, 2);
    add_bits(group, block + index / 4 * 64 + index % 2 * 32, index / 2 % 2 * 4, 15, 0);
    add_bits(group, block + 128 + index / 4 * 32, index % 4 * 2, 3, 4);
}

static void read_iq4_xs(Weights *group, const uint8_t *block, int index) {
    int low = block[4 + index / 2] >> index % 2 * 4 & 15, high = half_at(block + 2) >> 2 * index & 3;
    group->scale = half_at(block);
    group->scale_multipliers[0] = (low | high << 4) - 32;
    read_nibbles(group, block + 8 + 16 * index);
}

static Weights read_group(BlockType type, const uint8_t *row, size_t index) {
    size_t super = index / GROUPS_PER_SUPER, within = index % GROUPS_PER_SUPER;
    Weights group = {{0}};
    switch (type) {
    case IQ4_NL:
    case Q4_0: read_small_block(&group, row + 18 * index, 0, 0); break;
    case Q4_1: read_small_block(&group, row + 20 * index, 1, 0); break;
    case Q5_0: read_small_block(&group, row + 22 * index, 0, 1); break;
    case Q5_1: read_small_block(&group, row + 24 * index, 1, 1); break;
    case Q4_K: read_k_block(&group, row + 144 * super, within, 0); break;
    case Q5_K: read_k_block(&group, row + 176 * super, within, 1); break;
    case Q6_K: read_q6_k(&group, row + 210 * super, within); break;
    case IQ4_XS: read_iq4_xs(&group, row + 136 * super, within); break;
    case Q8_0:
        group.scale = half_at(row + 34 * index);
        memcpy(group.codes, row + 34 * index + 2, GROUP_SIZE);
    }
    return group;
}

static inline __attribute__((always_inline)) void
write_words(const Matrix *matrix, const Weights *group, size_t place, const int num_words) {
    uint32_t quads[8], words[8] = {0};
    memcpy(quads, group->codes, sizeof quads);
    _Pragma("GCC unroll 8") for (int quad = 0; quad < 8; quad++)
        for (int number = 0; number < MAX_PIECES; number++) {
            Piece piece = find_piece(num_words, quad, number);
            words[piece.word] |= (quads[quad] & piece.mask) << piece.shift;
        }
    for (int i = 0; i < num_words; i++)
        ((uint32_t *)(matrix->weights + i * matrix->stream_bytes))[place] = words[i];
}

/* With a constant number of words, the compiler works out the pieces. */
static void write_codes(const Matrix *matrix, const Weights *group, size_t place) {
    switch (bits_of_code(matrix->format)) {
    case 4: write_words(matrix, group, place, 4); break;
    case 5: write_words(matrix, group, place, 5); break;
    case 6: write_words(matrix, group, place, 6); break;
    default: write_words(matrix, group, place, 8);
    }
}

static void write_factors(Factors factors, uint16_t half, const int8_t *multipliers, int num_parts,
                          size_t group, size_t width, size_t output) {
    if (!factors.halves) return;
    factors.halves[(factors.multipliers ? group / GROUPS_PER_SUPER : group) * width + output] = half;
    for (int part = 0; factors.multipliers && part < num_parts; part++)
        factors.multipliers[(group * num_parts + part) * width + output] = multipliers[part];
}

static void repack_panel(const void *job, int panel, int thread) {
    const Repacking *repacking = job;
    const Matrix *matrix = repacking->matrix;
    size_t width = repacking->panel_width, num_groups = matrix->num_inputs / GROUP_SIZE;
    size_t num_left = matrix->num_outputs - panel * width;
    for (size_t index = 0, group = panel * num_groups; index < num_groups; index++, group++)
        for (size_t output = 0; output < width && output < num_left; output++) {
            const uint8_t *row = repacking->rows + (panel * width + output) * repacking->row_bytes;
            Weights weights = read_group(repacking->type, row, index);
            write_codes(matrix, &weights, group * width + output);
            write_factors(matrix->scales, weights.scale, weights.scale_multipliers,
                          count_parts(matrix->format), group, width, output);
            write_factors(matrix->offsets, weights.offset, &weights.offset_multiplier, 1, group,
                          width, output);
        }
}

int repack(const Matrix *matrix, int lanes, BlockType type, const uint8_t *rows, size_t row_bytes,
           int num_threads) {
    Pool *pool = pool_create(num_threads);
    if (!pool) return -1;
    int width = 2 * lanes, num_panels = (matrix->num_outputs + width - 1) / width;
    pool_wake(pool);
    parallel_for(pool, num_panels, repack_panel, &(Repacking){matrix, rows, row_bytes, width, type});
    pool_destroy(pool);
    return 0;
}

static float widen(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return half >> 15 ? -size : size;
}

void read_rows(const Matrix *matrix, BlockType type, const uint8_t *rows, size_t row_bytes,
               const int64_t *ids, int num_ids, float *weights) {
    int is_k = type == Q4_K || type == Q5_K, has_offset = is_k || type == Q4_1 || type == Q5_1;
    int has_multipliers = is_k || type == Q6_K || type == IQ4_XS;
    for (int row = 0; row < num_ids; row++)
        for (int index = 0; index < matrix->num_inputs / GROUP_SIZE; index++) {
            Weights group = read_group(type, rows + ids[row] * row_bytes, index);
            float scale = widen(group.scale);
            float offset = has_offset ? widen(group.offset) * (is_k ? group.offset_multiplier : 1) : 0;
            for (int i = 0; i < GROUP_SIZE; i++) {
                int multiplier = group.scale_multipliers[i * count_parts(matrix->format) / GROUP_SIZE];
                int code = matrix->format == CODES_TABLE ? CODE_TABLE[group.codes[i]] : (int8_t)group.codes[i];
                *weights++ = scale * (has_multipliers ? multiplier : 1) * (code - matrix->zero_point) + offset;
            }
        }
}
