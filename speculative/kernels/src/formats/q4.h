#pragma once

#include "scaled.h"

namespace forerun {

// An f16 scale, and 32 nibbles.
struct Q4_0 : Scaled<8, 15> {
    static constexpr Layout LAYOUT{32, 18};

    INLINE explicit Q4_0(Block block) : Scaled{block.f16(0)} {}
    INLINE static Words code(Block block, int i) { return nibble_code(block, 2, i); }
};

// An f16 scale and minimum, and 32 nibbles.
struct Q4_1 : Raised<15> {
    static constexpr Layout LAYOUT{32, 20};

    using Raised::Raised;
    INLINE static Words code(Block block, int i) { return nibble_code(block, 4, i); }
};

}  // namespace forerun
