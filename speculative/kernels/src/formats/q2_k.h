#pragma once

#include "sixteens.h"

namespace forerun {

// A weight is scale * factor * code - depth * minimum. A block has a byte for each 16 weights with their factor in its
// low nibble and their minimum in the high one, the codes, and the f16 scale and depth.
struct Q2_K : Sixteens<0, 3> {
    static constexpr int BITS = 16, SCALES = 80;
    static constexpr Layout LAYOUT{256, 84};
    Floats depth;
    Words minimum_pairs[8];

    INLINE explicit Q2_K(Block block) {
        const auto both = block.f16_pair(SCALES);
        scale = both[0], depth = both[1];
        widen(factor_pairs, [&](int i) INLINE_LAMBDA { return block.nibbles(4 * i, false); });
        widen(minimum_pairs, [&](int i) INLINE_LAMBDA { return block.nibbles(4 * i, true); });
    }

    INLINE static Words code(Block block, int i) { return two_bit_code(block, BITS, i); }

    INLINE friend Floats finish(const Q2_K& own, Ints dot, const Activations& x, Floats sum) {
        const Floats lowered = to_floats(dot_with_sums<8>(own.minimum_pairs, x.sums));
        return fma(fma(to_floats(dot), own.scale, lowered * -own.depth), all(x.unit), sum);
    }
};

}  // namespace forerun
