/* Moving a step's few rows about. Torch would take far longer, since a step evicts its code. */
#include <math.h>
#include <string.h>

#include "kernels.h"

void widen_rows(const uint16_t *table, size_t width, const int64_t *places, int num_rows, float *rows) {
    for (int row = 0; row < num_rows; row++)
        for (size_t i = 0; i < width; i++) {
            uint32_t bits = (uint32_t)table[places[row] * width + i] << 16;
            memcpy(rows + row * width + i, &bits, sizeof bits);
        }
}

void narrow_rows(uint16_t *table, size_t width, const int64_t *places, int num_rows, const float *rows) {
    for (int row = 0; row < num_rows; row++)
        for (size_t i = 0; i < width; i++) {
            uint32_t bits;
            memcpy(&bits, rows + row * width + i, sizeof bits);
            int is_nan = (bits & INT32_MAX) > 0x7f800000;
            table[places[row] * width + i] = is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
}

void mark_finite_rows(const float *rows, size_t width, int num_rows, char *marks) {
    for (int row = 0; row < num_rows; row++) {
        int is_finite = 1;
        for (size_t i = 0; i < width; i++) is_finite &= fabsf(rows[row * width + i]) < INFINITY;
        marks[row] = is_finite;
    }
}
