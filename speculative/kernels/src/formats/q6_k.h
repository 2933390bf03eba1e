#pragma once

#include "sixteens.h"

namespace forerun {

// A block has the codes' low nibbles, their top two bits, a signed byte for each factor, and the f16 scale.
struct Q6_K : Sixteens<32, 63> {
    static constexpr int TOP_BITS = 128, FACTORS = 192, SCALE = 208;
    static constexpr Layout LAYOUT{256, 210, SCALE};

    INLINE explicit Q6_K(Block block) {
        scale = block.f16(SCALE);
        widen(factor_pairs, [&](int i) INLINE_LAMBDA { return block.word(FACTORS + 4 * i); });
    }

    // Each half of the codes has 64 bytes of nibbles, and 32 of top bits.
    INLINE static Words code(Block block, int i) {
        const int half = i / 32, quarter = i / 8 % 4, offset = 4 * (i % 8);
        const Words low = block.nibbles(64 * half + 32 * (quarter % 2) + offset, quarter >= 2);
        const Words top = block.word(TOP_BITS + 32 * half + offset);
        return low | ((quarter < 3 ? top << (4 - 2 * quarter) : top >> 2) & 0x30303030);
    }
};

}  // namespace forerun
