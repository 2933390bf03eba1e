// What the formats with a whole-number factor for each 16 of their 256 weights share.
#pragma once

#include "../activations.h"
#include "../dot.h"
#include "../panel.h"

namespace forerun {

// A weight is scale * factor * (code - ZERO). With a GROUP of 32, the factors of a pair are equal.
template <int ZERO, int LARGEST, int GROUP = 16>
struct Sixteens {
    using Activations = Rounded256<16>;
    static constexpr int CODES = 64;
    Floats scale;
    Words factor_pairs[8];

    // `bytes(i)` holds the signed factors from 4 * i on.
    INLINE static void widen(Words* pairs, auto bytes) {
        UNROLLED_FOR (int pair = 0; pair < 8; pair++) {
            const int at = 2 * (pair % 2);
            pairs[pair] = Words(Shorts(pick_bytes(bytes(pair / 2), -1, at, -1, at + 1)) >> 8);
        }
    }

    INLINE friend Floats finish(const Sixteens& own, Ints dot, const Activations& x, Floats sum) {
        return fma(to_floats(dot - dot_with_sums<8>(own.factor_pairs, x.sums) * ZERO), own.scale * x.unit, sum);
    }

    template <int SIZE, class Codes>
    INLINE static void add(const auto* own, Codes code, const Activations* x, intptr_t /*stride*/, Floats* sums) {
        Ints dots[SIZE * Codes::PANELS]{};
        code.template each<8>([&](int pair) INLINE_LAMBDA {
            UNROLLED_FOR (int half = 0; half < 32 / GROUP; half++) {
                const int group = 2 * pair + half;
                const auto factor = [&](int panel)
                                        INLINE_LAMBDA { return half_as_factor(own[panel].factor_pairs[pair], half); };
                add_dots<SIZE, GROUP / 4, LARGEST>(dots, code, 4 * group, x, intptr_t{16} * group, factor);
            }
        });
        each_sum<Codes::PANELS, SIZE>([&](int panel, int t, int at)
                                          INLINE_LAMBDA { sums[at] = finish(own[panel], dots[at], x[t], sums[at]); });
    }
};

// Each half of a block's two-bit codes has 32 bytes, of which each quarter of that half has two bits.
INLINE Words two_bit_code(Block block, int offset, int i) {
    return (block.word(offset + 32 * (i / 32) + 4 * (i % 8)) >> (2 * (i / 8 % 4))) & 0x03030303;
}

}  // namespace forerun
