#pragma once

#include "sixteens.h"

namespace forerun {

// A block has the codes' third bits, their low two bits, the factors' low nibbles, their top two bits, and the f16
// scale. The factors are raised by 32.
struct Q3_K : Sixteens<4, 7> {
    static constexpr int LOW_BITS = 32, FACTORS = 96, FACTOR_TOPS = 104, SCALE = 108;
    static constexpr Layout LAYOUT{256, 110, SCALE};

    INLINE explicit Q3_K(Block block) {
        scale = block.f16(SCALE);
        widen(factor_pairs, [&](int i) INLINE_LAMBDA {
            const Words top = (block.word(FACTOR_TOPS) >> (2 * i)) & 0x03030303;
            return Words(Bytes(block.nibbles(FACTORS + 4 * (i % 2), i >= 2) | top << 4) - 32);
        });
    }

    INLINE static Words code(Block block, int i) {
        const Words third = block.word(4 * (i % 8));
        const int bit = i / 8;
        return two_bit_code(block, LOW_BITS, i) | ((bit < 2 ? third << (2 - bit) : third >> (bit - 2)) & 0x04040404);
    }
};

}  // namespace forerun
