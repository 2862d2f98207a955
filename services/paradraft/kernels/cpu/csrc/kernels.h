/* What Python calls. The structs are mirrored field for field in ../library.py.
 *
 * The rule behind lossless speculation: the order in which one row's sums are taken depends on
 * nothing but that row. Batch mates, chunk boundaries and threads only decide who computes it.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "pool.h"

#define BLOCK_SIZE 32 /* tokens in a KV block */
#define MAX_ROPES 2

#define NUM_STREAMS 4
#define GROUP_SIZE 32      /* inputs that are rounded together */
#define GROUPS_PER_SUPER 8 /* where scales come in two levels */

/* From CODES_4 on, a weight is scale * (code - zero_point) + offset. */
typedef enum { FP32, BF16, FP16, INT8, CODES_4, CODES_5, CODES_6, CODES_8, CODES_TABLE } Format;

static const int8_t CODE_TABLE[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

static inline int bits_of_code(Format format) {
    return format == CODES_8 ? 8 : format == CODES_6 ? 6 : format == CODES_5 ? 5 : 4;
}

/* Some bits of each of a quad's four codes: a word, shifted down and masked. */
typedef struct {
    int word, shift;
    uint32_t mask; /* 0 if the codes need no such piece */
} Piece;

#define MAX_PIECES 3

/* The first quads have a word each, so that one operation reads them. The bits that they leave at
 * the top of each byte hold the other quads, end to end. */
static inline __attribute__((always_inline)) Piece find_piece(int num_bits, int quad, int number) {
    if (quad < num_bits) return (Piece){quad, 0, number ? 0 : ((1u << num_bits) - 1) * 0x01010101};
    int spare = 8 - num_bits, first = (quad - num_bits) * num_bits, word = first / spare + number;
    int offset = word * spare - first; /* of that word's spare bits within the code */
    uint32_t mask = ((1u << spare) - 1) << 8 >> (8 - offset) & ((1u << num_bits) - 1);
    return offset < num_bits ? (Piece){word, num_bits - offset, mask * 0x01010101} : (Piece){0};
}

/* Of a group, each with a scale of its own. */
static inline int count_parts(Format format) { return format == CODES_6 ? 2 : 1; }

/* The scales or the offsets of groups. Each is an fp16, or a multiple of its super-group's. */
typedef struct {
    uint16_t *halves;    /* [panel][group or super-group][output] */
    int8_t *multipliers; /* [panel][group][part][output], or NULL */
} Factors;

/* Weights in panels of 2 * lanes outputs, as panel.h or, for codes, group_panel.h reads them. */
typedef struct {
    char *weights;
    const float *bias; /* padded to whole panels, or NULL */
    const float *input_scales, *output_scales; /* an INT8 weight stands for its product with both */
    Factors scales, offsets; /* of codes, which may have no offsets */
    size_t stream_bytes;
    int32_t num_inputs, num_outputs, zero_point;
    Format format;
    float cap; /* that the outputs approach smoothly, unless it is 0 */
} Matrix;

/* An output head, with a rough copy that can rule out nearly every token. */
typedef struct {
    Matrix exact, rough;
    /* The most by which each output of the two can differ, over the length of the scaled input. */
    const float *error_bounds;
} Head;

/* From here to Layer, ../../../models/spec.py and layers.py say what the fields mean. A part that
 * a layer lacks is NULL, or all zeros. */
typedef struct {
    const float *inverse_frequencies;
    int32_t width, trained_positions;
    float magnitude, query_growth;
} Rope;

typedef struct {
    const float *query_norm, *key_norm;
    /* Its part of the first block. A block has all layers of its kind, so short texts touch few
     * pages: [block][layer][kv head]: keys and then values, as paged_cache.h lays them out */
    char *cache;
    size_t block_bytes;
    int32_t num_heads, num_kv_heads, head_dim, padded_head_dim, window, causal;
    int32_t has_values, norms_values, has_gate;
    int32_t rope; /* among the decoder's, or -1 */
    int32_t slides, owns_cache;
    float scale;
} Attention;

typedef struct {
    const float *kernel, *decay_rates, *step_biases, *norm;
    /* Its part of the first state: matrices [value head][panel][key dim][column], and then its log */
    float *memory;
    size_t state_floats;
    int32_t num_key_heads, num_value_heads, key_dim, value_dim, kernel_size, cycles_key_heads;
} Recurrent;

typedef struct {
    Matrix gate, up, down;
} Mlp;

typedef struct {
    const Mlp *each;
    Matrix router, mlp_gate;
    const float *scales, *router_norm, *input_norm, *output_norm, *mlp_output_norm;
    int32_t num_chosen, renormalises;
} Experts;

typedef struct {
    Matrix inputs[4]; /* neighbours of one format are joined, which leaves the last ones empty */
    Matrix output;
    Attention attention;
    Recurrent recurrent;
    Mlp mlp;
    Experts experts;
    Matrix own_gate, own_down;
    const float *mixer_norm, *after_mixer_norm, *mlp_norm, *after_mlp_norm, *after_own_norm;
    float scale;
} Layer;

typedef struct {
    const Layer *layers;
    Rope ropes[MAX_ROPES];
    int32_t num_layers, hidden_size, has_gelu;
    int32_t last_writer; /* the last layer that puts anything in the cache */
    int32_t max_width;   /* of any matrix's inputs or outputs, joined as a mixer's are */
    int32_t max_heads, max_head_dim, max_chosen, max_expert_width; /* that dim is padded */
    Format cache_format; /* FP32, FP16 or INT8 */
    float norm_epsilon;
} Decoder;

/* Consecutive rows of one sequence. */
typedef struct {
    int32_t num_rows;
    int32_t start;      /* the first row's place in the sequence's cache */
    int32_t position;   /* the first row's RoPE position */
    int32_t tables[2];  /* where its blocks, and its window's, begin in Batch.blocks */
    int32_t num_unread; /* leading rows that need only leave their mark in the cache */
    int32_t source, target, num_replayed, num_unsettled; /* StateUse in ../../backend.py */
} Span;

typedef struct {
    const Span *spans;
    const int32_t *blocks;
    const float *layer_inputs; /* [row][layer][own_down's inputs], or NULL */
    int32_t num_spans, num_rows;
} Batch;

typedef struct {
    uint64_t noise_key;
    float temperature; /* 0 is greedy */
    float top_p;
    int32_t top_k; /* 0 keeps all */
    float max_gap; /* of a scaled logit below the largest; finite */
    int32_t follows_vllm;
} Draw;

/* An EAGLE drafter, from its fused states on. */
typedef struct {
    const Decoder *decoder;
    Matrix head;
    const uint16_t *embedding; /* bf16 */
    const int32_t *token_ids;  /* of the head's outputs */
    const float *token_norm, *state_norm, *final_norm;
    int32_t norm_before_residual, norm_output;
} Chain;

typedef struct {
    int32_t token;
    float chance;
} Guess;

/* One instruction set's kernels. Those that return int give 0, or -1 when out of memory. */
typedef struct {
    int32_t lanes;
    void (*linear)(Pool *, const Matrix *, const float *input, float *output, int num_rows);
    void (*rms_norm)(Pool *, const float *input, const float *gain, float *output, int num_rows,
                     int width, float epsilon);
    /* Updates hidden in place, and copies it to taps [row][tap] after tap_layers[tap] layers.
     * The first layer's attention reads first_input, or the normed hidden when that is NULL. */
    int (*forward)(Pool *, const Decoder *, const Batch *, float *hidden, const float *first_input,
                   const int32_t *tap_layers, int num_taps, float *taps);
    /* Caches, in every layer, the keys and values of the same rows. */
    int (*store_context)(Pool *, const Decoder *, const Batch *, const float *context);
    /* Gives each row's column. token_ids names the columns, or is NULL when they are the ids. */
    int (*sample)(Pool *, const float *logits, int num_rows, int width, const int32_t *token_ids,
                  const Draw *draws, int32_t *columns);
    /* Gives what sample would from the exact head's logits. No draw may have top_k or top_p. */
    int (*draw)(Pool *, const Head *, const float *input, int num_rows, const Draw *draws,
                int32_t *columns);
    /* Gives what sample draws from, as [row][column]. */
    int (*probabilities)(Pool *, const float *logits, int num_rows, int width, const Draw *draws,
                         float *output);
    /* Runs the context's rows, and drafts on from each span. draws is [draft][span], and guesses
     * [span][draft]. Overwrites states. It stops once no span's drafts have a chance of
     * give_up_below to hold together, and gives the number that each has, in place of 0. */
    int (*draft_chain)(Pool *, const Chain *, const Batch *context, float *states,
                       const int32_t *tokens, int num_drafts, const Draw *draws, Guess *guesses,
                       float give_up_below);
    /* Only reads, to show how fast memory can be read. */
    void (*read_memory)(Pool *, const char *data, size_t num_bytes);
} Kernels;

/* Older compilers know the dot products only if the whole build may use them. */
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || \
                             (defined(__linux__) && (__GNUC__ >= 9 || __clang_major__ >= 16)))
#define BUILDS_NEON_DOT 1
#endif

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx2_kernels, neon_dot_kernels,
    neon_kernels, portable_kernels;

/* NULL when this CPU lacks the instruction set. */
const Kernels *find_kernels(const char *instruction_set);

typedef enum { Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS } BlockType;

/* Fills a zeroed matrix of codes from the rows of a GGUF tensor. Gives 0, or -1 without threads. */
int repack(const Matrix *, int lanes, BlockType, const uint8_t *rows, size_t row_bytes,
           int num_threads);

/* The exact weights of some such rows. Of the matrix, only its format, zero point and inputs count. */
void read_rows(const Matrix *, BlockType, const uint8_t *rows, size_t row_bytes, const int64_t *ids,
               int num_ids, float *weights);

/* From and to those places in a table of bf16, which is rounded to the nearest. */
void widen_rows(const uint16_t *table, size_t width, const int64_t *places, int num_rows, float *rows);
void narrow_rows(uint16_t *table, size_t width, const int64_t *places, int num_rows, const float *rows);

void mark_finite_rows(const float *rows, size_t width, int num_rows, char *marks);
