#pragma once

#include "../activations.h"
#include "../dot.h"
#include "../panel.h"

namespace forerun {

// Q4_K and Q5_K: eight groups of 32 weights, each of which is scale * factor * code - depth * minimum. A block has the
// f16 scale and depth, 12 bytes of six-bit factors and minimums, for Q5_K the codes' fifth bits, and their nibbles.
template <int BITS>
struct WithMinimums {
    static constexpr int FIFTH_BITS = 16, NIBBLES = BITS == 5 ? 48 : 16;
    static constexpr Layout LAYOUT{256, NIBBLES + 128};
    using Activations = Rounded256<32>;
    static constexpr int CODES = 64;
    std::array<Floats, 2> scale_and_depth;
    Words factors[8], minimum_pairs[4];

    INLINE explicit WithMinimums(Block block) : scale_and_depth(block.f16_pair(0)) {
        UNROLLED_FOR (int kind = 0; kind < 2; kind++) {
            // A byte for each group. The last four have their top bits above those of the first four.
            const Words first = block.word(4 + 4 * kind);
            const Words bytes[2]{first & 0x3f3f3f3f, block.nibbles(12, kind) | ((first >> 2) & 0x30303030)};
            UNROLLED_FOR (int group = 0; group < 8; group++) {
                const int at = group % 4;
                if (kind == 0) factors[group] = byte_as_factor(bytes[group / 4], at);
                if (kind == 1 && group % 2 == 0)
                    minimum_pairs[group / 2] = pick_bytes(bytes[group / 4], at, -1, at + 1, -1);
            }
        }
    }

    // Two groups share 32 bytes, the first in the low nibbles.
    INLINE static Words code(Block block, int i) {
        const int group = i / 8, offset = 4 * (i % 8);
        const Words low = block.nibbles(NIBBLES + 32 * (group / 2) + offset, group % 2);
        if constexpr (BITS == 4) return low;
        const Words fifth = block.word(FIFTH_BITS + offset);
        return low | ((group < 4 ? fifth << (4 - group) : fifth >> (group - 4)) & 0x10101010);
    }

    template <int SIZE, class Codes>
    INLINE static void add(const auto* own, Codes code, const Activations* x, intptr_t /*stride*/, Floats* sums) {
        Ints dots[SIZE * Codes::PANELS]{};
        code.template each<8>([&](int group) INLINE_LAMBDA {
            const auto factor = [&](int panel) INLINE_LAMBDA { return own[panel].factors[group]; };
            add_dots<SIZE, 8, (1 << BITS) - 1>(dots, code, 8 * group, x, intptr_t{32} * group, factor);
        });
        each_sum<Codes::PANELS, SIZE>([&](int panel, int t, int at) INLINE_LAMBDA {
            const auto [scale, depth] = own[panel].scale_and_depth;
            const Ints lowered = dot_with_sums<4>(own[panel].minimum_pairs, x[t].sums);
            sums[at] = fma(fma(to_floats(dots[at]), scale, to_floats(lowered) * -depth), all(x[t].unit), sums[at]);
        });
    }
};

using Q4_K = WithMinimums<4>;
using Q5_K = WithMinimums<5>;

}  // namespace forerun
