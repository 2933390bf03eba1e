#pragma once

#include "scaled.h"

namespace forerun {

// A word that holds the fifth bit of each code, then 32 nibbles.
INLINE Words five_bit_code(Block block, int offset, int i) {
    // Each byte gets the word's byte that has its bit, and then keeps that bit alone.
    const Words own = i % 2 ? Words{} + 0x80402010 : Words{} + 0x08040201;
    const auto is_set = Words(Bytes(pick_bytes(block.word(offset), i / 2, i / 2, i / 2, i / 2) & own) == Bytes(own));
    return nibble_code(block, offset + 4, i) | (is_set & 0x10101010);
}

// An f16 scale, and the codes.
struct Q5_0 : Scaled<16, 31> {
    static constexpr Layout LAYOUT{32, 22};

    INLINE explicit Q5_0(Block block) : Scaled{block.f16(0)} {}
    INLINE static Words code(Block block, int i) { return five_bit_code(block, 2, i); }
};

// An f16 scale and minimum, and the codes.
struct Q5_1 : Raised<31> {
    static constexpr Layout LAYOUT{32, 24};

    using Raised::Raised;
    INLINE static Words code(Block block, int i) { return five_bit_code(block, 4, i); }
};

}  // namespace forerun
