#pragma once

#include "../activations.h"
#include "../dot.h"
#include "../panel.h"

namespace forerun {

// Sixteen groups of 16 weights, each of which is scale * factor * (code - 32). A block has the codes' low nibbles,
// their top two bits, a signed byte for each factor, and the f16 scale.
struct Q6_K {
    static constexpr int TOP_BITS = 128, FACTORS = 192, SCALE = 208;
    static constexpr Layout LAYOUT{256, 210, SCALE};
    using Activations = Rounded256<16>;
    static constexpr int CODES = 64;
    Floats scale;
    Words factor_pairs[8];

    INLINE explicit Q6_K(Block block) : scale(block.f16(SCALE)) {
        UNROLLED_FOR (int pair = 0; pair < 8; pair++) {
            const int at = 2 * (pair % 2);
            factor_pairs[pair] =
                Words(Shorts(pick_bytes(block.word(FACTORS + 4 * (pair / 2)), -1, at, -1, at + 1)) >> 8);
        }
    }

    // Each half of the codes has 64 bytes of nibbles, and 32 of top bits.
    INLINE static Words code(Block block, int i) {
        const int half = i / 32, quarter = i / 8 % 4, offset = 4 * (i % 8);
        const Words low = block.nibbles(64 * half + 32 * (quarter % 2) + offset, quarter >= 2);
        const Words top = block.word(TOP_BITS + 32 * half + offset);
        return low | ((quarter < 3 ? top << (4 - 2 * quarter) : top >> 2) & 0x30303030);
    }

    template <int SIZE>
    INLINE void add(auto code, const Activations* x, intptr_t /*stride*/, Floats* sums) const {
        Ints dots[SIZE]{};
        code.template each<8>([&](int pair) INLINE_LAMBDA {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                const int group = 2 * pair + half;
                add_dots<SIZE, 4, 63>(dots, code, 4 * group, x, intptr_t{16} * group,
                                      half_as_factor(factor_pairs[pair], half));
            }
        });
        UNROLLED_FOR (int t = 0; t < SIZE; t++) {
            Ints raised{};
            UNROLLED_FOR (intptr_t i = 0; i < 8; i++) raised += dot_pairs(factor_pairs[i], all_four(x[t].sums + 2 * i));
            sums[t] = fma(to_floats(dots[t] - raised * 32), scale * x[t].unit, sums[t]);
        }
    }
};

}  // namespace forerun
