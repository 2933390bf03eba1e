#pragma once

#include "scaled.h"

namespace forerun {

// An f16 scale, and 32 signed bytes.
struct Q8_0 : ScaledSigned {
    static constexpr Layout LAYOUT{32, 34};

    INLINE explicit Q8_0(Block block) : ScaledSigned{block.f16(0)} {}
    INLINE static auto code(Block block, int i) { return signed_code(block.word(2 + 4 * i)); }
};

}  // namespace forerun
