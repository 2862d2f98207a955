/* What NEON is with and without dot products. */
#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 8
#define multiply_add(a, b, c) vfmaq_f32(c, a, b)
#define broadcast vdupq_n_f32
#define add_pairs(a, b, c) (sum_of_products((int16x8_t)(a), (int16x8_t)(b)) + (c))
#define all_lanes(mask) vminvq_u32((uint32x4_t)(mask))
#define widen_halves(source) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const void *)(source))))
#define look_up(table, codes) (Integers) vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)(codes))

static inline int32x4_t sum_of_products(int16x8_t a, int16x8_t b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
