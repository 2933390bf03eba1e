// Attention's two products. A query's arithmetic is the same in every size of tile, and with either reader.
#pragma once

#include "readers.h"

namespace forerun {

// Each query of a tile takes four registers for sums, and one for itself.
constexpr int QUERY_TILE = (REGISTERS - 1) / 5;

// The dot product of each query with each of four keys.
INLINE void score_four(const float* queries, int count, auto keys, intptr_t width, float* scores) {
    in_tiles<QUERY_TILE>(count, [&]<int SIZE>(intptr_t first) INLINE_LAMBDA {
        const float* query = queries + first * width;
        Floats sums[SIZE][4]{};
        intptr_t i = 0;
        do {
            Floats own[SIZE];
            UNROLLED_FOR (int q = 0; q < SIZE; q++) own[q] = load<Floats>(query + q * width + i);
            UNROLLED_FOR (int k = 0; k < 4; k++) {
                const Floats key = in_register(keys(k, i));
                UNROLLED_FOR (int q = 0; q < SIZE; q++) sums[q][k] = fma(own[q], key, sums[q][k]);
            }
        } while ((i += LANES) < width);
        UNROLLED_FOR (int q = 0; q < SIZE; q++) store(scores + (first + q) * STRETCH, sum_each(sums[q]));
    });
}

// Adds VECTORS vectors from `offset` on of each of `cells` values, in their order, to each query's output, by that
// query's weights.
template <int VECTORS>
INLINE void add_values(const float* weights, int count, auto values, int cells, intptr_t offset, float* outputs,
                       intptr_t width) {
    in_tiles<QUERY_TILE>(count, [&]<int SIZE>(intptr_t first) INLINE_LAMBDA {
        float* output = outputs + first * width + offset;
        Floats sums[SIZE][VECTORS];
        UNROLLED_FOR (int q = 0; q < SIZE; q++) {
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) sums[q][v] = load<Floats>(output + q * width + v * LANES);
        }
        intptr_t cell = 0;
        do {
            Floats own[SIZE];
            UNROLLED_FOR (int q = 0; q < SIZE; q++) own[q] = all(weights[(first + q) * STRETCH + cell]);
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) {
                const Floats value = in_register(values(cell, offset + v * LANES));
                UNROLLED_FOR (int q = 0; q < SIZE; q++) sums[q][v] = fma(own[q], value, sums[q][v]);
            }
        } while (++cell < cells);
        UNROLLED_FOR (int q = 0; q < SIZE; q++) {
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) store(output + q * width + v * LANES, sums[q][v]);
        }
    });
}

}  // namespace forerun
