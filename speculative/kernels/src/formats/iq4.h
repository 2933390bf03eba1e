#pragma once

#include "scaled.h"

namespace forerun {

// 32 nibbles, each of which names one of 16 unevenly spaced levels.
INLINE auto level_code(Block block, int offset, int i) {
    static constexpr std::array<int8_t, 16> LEVELS{-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1,    13,   25,  38,  53,  69,  89,  113};
    return signed_code(look_up(LEVELS, nibble_code(block, offset, i)));
}

// An f16 scale, and 32 levels.
struct IQ4_NL : ScaledSigned {
    static constexpr Layout LAYOUT{32, 18};

    INLINE explicit IQ4_NL(Block block) : ScaledSigned{block.f16(0)} {}
    INLINE static auto code(Block block, int i) { return level_code(block, 2, i); }
};

// An f16 scale; the top two and then the low four bits of eight factors, raised by 32; and 32 levels for each.
struct IQ4_XS {
    static constexpr Layout LAYOUT{256, 136};
    using Activations = ScaledSigned::Activations;
    static constexpr int CODES = 64;
    Floats scales[8];

    INLINE explicit IQ4_XS(Block block) {
        const Floats scale = block.f16_pair(0)[0];
        UNROLLED_FOR (int group = 0; group < 8; group++) {
            const Words high = (block.word(0) >> (16 + 2 * group)) & 3, low = (block.word(4) >> (4 * group)) & 15;
            scales[group] = scale * to_floats(Ints(high << 4 | low) - 32);
        }
    }

    INLINE static auto code(Block block, int i) { return level_code(block, 8 + 16 * (i / 8), i % 8); }

    template <int SIZE, class Codes>
    INLINE static void add(const auto* own, Codes code, const Activations* x, intptr_t stride, Floats* sums) {
        code.template each<8>([&](int group) INLINE_LAMBDA {
            const auto scale = [&](int panel) INLINE_LAMBDA { return own[panel].scales[group]; };
            ScaledSigned::add_group<SIZE>(scale, code, 8 * group, x + group * stride, sums);
        });
    }
};

}  // namespace forerun
