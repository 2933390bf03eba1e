// Products of float weights whose rows are no whole number of blocks, as in a LoRA adapter of rank 4 or 12.
#pragma once

#include <bit>
#include <cmath>

#include "tiling.h"

namespace forerun {

class ShortRows {
    static constexpr int TILE = 32;

public:
    // Beyond this, ggml's vectors are much faster. Only image encoders have such rows, and no pass cuts an image.
    static constexpr int64_t LONGEST = 512;

    static bool takes(const Tensor& weights) {
        const bool floats = weights.type == Type::F32 || weights.type == Type::F16 || weights.type == Type::BF16;
        return floats && weights.ne[0] > 0 && weights.ne[0] <= LONGEST;
    }

    ShortRows(const Tensor& op, int thread, int threads, Scratch& scratch)
        : weights_(*op.src[0]), tiling_(op, TILE, thread, threads, scratch) {}

    void run(const Team& team) {
        tiling_.build(team.index == 0);
        const int64_t rows = weights_.ne[1];
        for (int64_t index = 0; index < tiling_.n_tiles; index++) {
            for (int64_t row = team.first(rows); row < team.last(rows); row++) multiply(tiling_.tiles[index], row);
        }
    }

private:
    void multiply(const Tile& tile, int64_t row) const {
        float values[LONGEST];
        const int64_t length = weights_.ne[0];
        for (int64_t at = 0; at < length; at++) values[at] = value(tile.matrix + row * weights_.nb[1], at);
        for (int t = 0; t < tile.tokens; t++) {
            const Column& column = tiling_.columns[tile.first + t];
            float sum = 0;
            for (int64_t at = 0; at < length; at++) sum = std::fma(values[at], column.input[at], sum);
            column.output[row] = sum;
        }
    }

    float value(const char* row, int64_t at) const {
        if (weights_.type == Type::F32) return reinterpret_cast<const float*>(row)[at];
        const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[at];
        return weights_.type == Type::F16 ? from_f16(Halves{bits})[0] : std::bit_cast<float>(uint32_t{bits} << 16);
    }

    const Tensor& weights_;
    Tiling tiling_;
};

}  // namespace forerun
