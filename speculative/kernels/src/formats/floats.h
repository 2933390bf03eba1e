#pragma once

#include "../activations.h"
#include "../dot.h"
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
    template <int SIZE, class Codes>
    INLINE static void add(const auto* /*own*/, Codes code, const Activations* x, intptr_t /*stride*/, Floats* sums) {
        constexpr int PANELS = Codes::PANELS;
        Floats parts[SIZE * PANELS][2];
        UNROLLED_FOR (int i = 0; i < CODES; i++) {
            std::array<Floats, 2> weights[PANELS];
            UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) weights[panel] = code(panel, i);
            UNROLLED_FOR (int j = 0; j < 2 * SIZE; j++) {
                const Floats value = all(x[j / 2].values[2 * i + j % 2]);
                UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) {
                    Floats& part = parts[j / 2 * PANELS + panel][j % 2];
                    part = in_register(i ? fma(weights[panel][j % 2], value, part) : weights[panel][j % 2] * value);
                }
            }
        }
        UNROLLED_FOR (int at = 0; at < SIZE * PANELS; at++) sums[at] += parts[at][0] + parts[at][1];
    }
};

#if FORERUN_BF16
// BF16 weights times activations that are rounded to BF16, as ggml's are on such a CPU.
struct PairedBF16 {
    static constexpr Layout LAYOUT = Unquantised<Type::BF16>::LAYOUT;
    using Activations = RoundedToBF16;
    static constexpr int CODES = 4;

    INLINE explicit PairedBF16(Block /*block*/) {}

    INLINE static Words code(Block block, int i) { return block.word(4 * i); }

    template <int SIZE, class Codes>
    INLINE static void add(const auto* /*own*/, Codes code, const Activations* x, intptr_t /*stride*/, Floats* sums) {
        Floats parts[SIZE * Codes::PANELS];
        UNROLLED_FOR (int i = 0; i < CODES; i++) {
            each_sum<Codes::PANELS, SIZE>([&](int panel, int t, int at) INLINE_LAMBDA {
                parts[at] = add_bf16_products(i ? parts[at] : sums[at], code(panel, i),
                                              all_four(x[t].halves + intptr_t{2} * i));
            });
        }
        std::copy_n(parts, SIZE * Codes::PANELS, sums);
    }
};
#endif

}  // namespace forerun
