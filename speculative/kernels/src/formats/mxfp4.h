#pragma once

#include "scaled.h"

namespace forerun {

// A byte that is the scale's exponent, and 32 four-bit floats.
struct MXFP4 : Scaled<12, 24> {
    static constexpr Layout LAYOUT{32, 17};

    // The scale is 2 ^ (exponent - 128), of which the two smallest are subnormal.
    INLINE explicit MXFP4(Block block) : Scaled{} {
        const Ints exponent = block.byte(0);
        scale = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    }

    INLINE static Words code(Block block, int i) {
        // Twice each float, raised by 12.
        static constexpr std::array<int8_t, 16> RAISED{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
        return look_up(RAISED, nibble_code(block, 1, i));
    }
};

}  // namespace forerun
