// Attention's two products. A query's arithmetic is the same in every size of tile, and with either reader.
#pragma once

#include "readers.h"

namespace forerun {

// Each query of a tile takes four registers for sums, and one for itself.
constexpr int QUERY_TILE = (REGISTERS - 1) / 5;

// How often either product advances its Lookahead, for one head of a stretch.
constexpr int64_t steps_for(int queries, int width) {
    return divide_up(queries, QUERY_TILE) * std::max(1, width / LANES / 4) * STRETCH;
}

// Two tiles of equal size keep more sums in flight than a full one and a small one.
INLINE void in_query_tiles(int count, auto tile) {
    const int first = count > QUERY_TILE && count < 2 * QUERY_TILE ? count / 2 : 0;
    ROLLED_FOR (int start = 0, end = first ? first : count; start < count; start = end, end = count) {
        in_tiles<QUERY_TILE>(end - start,
                             [&]<int SIZE>(intptr_t at) INLINE_LAMBDA { tile.template operator()<SIZE>(start + at); });
    }
}

// The dot product of each query with each of four keys.
INLINE void score_four(const float* queries, int count, auto keys, intptr_t width, float* scores, auto& ahead) {
    in_query_tiles(count, [&]<int SIZE>(intptr_t first) INLINE_LAMBDA {
        const float* query = queries + first * width;
        Floats sums[SIZE][4]{};
        intptr_t i = 0;
        do {
            ahead.advance();
            Floats own[SIZE];
            UNROLLED_FOR (int q = 0; q < SIZE; q++) own[q] = load<Floats>(query + q * width + i);
            UNROLLED_FOR (int k = 0; k < 4; k++) {
                const Floats key = in_register(keys(k, 0, i));
                UNROLLED_FOR (int q = 0; q < SIZE; q++) sums[q][k] = fma(own[q], key, sums[q][k]);
            }
        } while ((i += LANES) < width);
        UNROLLED_FOR (int q = 0; q < SIZE; q++) store(scores + (first + q) * STRETCH, sum_each(sums[q]));
    });
}

// Adds VECTORS vectors from `start + offset` on of each of `cells` values, in their order, to each query's output, by
// that query's weights.
template <int VECTORS>
INLINE void add_values(const float* weights, int count, auto values, int cells, intptr_t start, intptr_t offset,
                       float* outputs, intptr_t width, auto& ahead) {
    in_query_tiles(count, [&]<int SIZE>(intptr_t first) INLINE_LAMBDA {
        float* output = outputs + first * width + start + offset;
        Floats sums[SIZE][VECTORS];
        UNROLLED_FOR (int q = 0; q < SIZE; q++) {
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) sums[q][v] = load<Floats>(output + q * width + v * LANES);
        }
        intptr_t cell = 0;
        do {
            if (VECTORS == 4) ahead.advance();
            Floats own[SIZE];
            UNROLLED_FOR (int q = 0; q < SIZE; q++) own[q] = all(weights[(first + q) * STRETCH + cell]);
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) {
                const Floats value = in_register(values(cell, start, offset + v * LANES));
                UNROLLED_FOR (int q = 0; q < SIZE; q++) sums[q][v] = fma(own[q], value, sums[q][v]);
            }
        } while (++cell < cells);
        UNROLLED_FOR (int q = 0; q < SIZE; q++) {
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) store(output + q * width + v * LANES, sums[q][v]);
        }
    });
}

}  // namespace forerun
