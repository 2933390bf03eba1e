#pragma once

#include "../activations.h"
#include "../ggml_abi.h"
#include "../panel.h"

namespace forerun {

// Eight F32, F16 or BF16 weights. The activations are not rounded.
template <Type TYPE>
struct Unquantised {
    static constexpr Layout LAYOUT{8, TYPE == Type::F32 ? 32 : 16, 0, TYPE == Type::F16};
    using Activations = Unrounded;
    static constexpr int CODES = 4;

    INLINE explicit Unquantised(Block /*block*/) {}

    INLINE static std::array<Floats, 2> code(Block block, int i) {
        if constexpr (TYPE == Type::F32) return {Floats(block.word(8 * i)), Floats(block.word(8 * i + 4))};
        if constexpr (TYPE == Type::F16) return {block.f16(4 * i), block.f16(4 * i + 2)};
        return {Floats(block.word(4 * i) << 16), Floats(block.word(4 * i) & 0xffff0000)};
    }

    // The block is summed by itself, and so need not wait for the sum so far.
    template <int SIZE>
    INLINE void add(auto code, const Activations* x, intptr_t /*stride*/, Floats* sums) const {
        Floats parts[SIZE][2];
        UNROLLED_FOR (int i = 0; i < CODES; i++) {
            const std::array<Floats, 2> weights = code(i);
            UNROLLED_FOR (int j = 0; j < 2 * SIZE; j++) {
                const Floats value = all(x[j / 2].values[2 * i + j % 2]);
                Floats& part = parts[j / 2][j % 2];
                part = in_register(i ? fma(weights[j % 2], value, part) : weights[j % 2] * value);
            }
        }
        UNROLLED_FOR (int t = 0; t < SIZE; t++) sums[t] += parts[t][0] + parts[t][1];
    }
};

}  // namespace forerun
