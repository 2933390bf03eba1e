// What the formats with a float scale for each 32 weights share. product.h says what a format is.
#pragma once

#include "../activations.h"
#include "../dot.h"
#include "../panel.h"

namespace forerun {

// Of 32 four-bit codes in 16 bytes, the low nibbles are the first 16.
INLINE Words nibble_code(Block block, int offset, int i) { return block.nibbles(offset + 4 * (i % 4), i >= 4); }

// A weight is scale * (code - ZERO).
template <int ZERO, int LARGEST>
struct Scaled {
    using Activations = Rounded32<ZERO>;
    static constexpr int CODES = 8;
    Floats scale;

    template <int SIZE, class Codes>
    INLINE static void add(const auto* own, Codes code, const Activations* x, intptr_t /*stride*/, Floats* sums) {
        add_group<SIZE>([&](int panel) INLINE_LAMBDA { return own[panel].scale; }, code, 0, x, sums);
    }

    template <int SIZE, class Codes>
    INLINE static void add_group(auto scale, Codes code, int first, const Activations* x, Floats* sums) {
        Ints dots[SIZE * Codes::PANELS]{};
        add_dots<SIZE, CODES, LARGEST>(dots, code, first, x, 0);
        each_sum<Codes::PANELS, SIZE>([&](int panel, int t, int at) INLINE_LAMBDA {
            sums[at] = fma(to_floats(ZERO ? dots[at] + x[t].offset : dots[at]), scale(panel) * x[t].unit, sums[at]);
        });
    }
};

using ScaledSigned = Scaled<SIGNED_ZERO, 128>;

// A weight is scale * code + minimum, both of which lead the block as f16.
template <int LARGEST>
struct Raised {
    using Activations = Rounded32<-1>;
    static constexpr int CODES = 8;
    std::array<Floats, 2> scale_and_minimum;

    INLINE explicit Raised(Block block) : scale_and_minimum(block.f16_pair(0)) {}

    template <int SIZE, class Codes>
    INLINE static void add(const auto* own, Codes code, const Activations* x, intptr_t /*stride*/, Floats* sums) {
        Ints dots[SIZE * Codes::PANELS]{};
        add_dots<SIZE, CODES, LARGEST>(dots, code, 0, x, 0);
        each_sum<Codes::PANELS, SIZE>([&](int panel, int t, int at) INLINE_LAMBDA {
            const auto [scale, minimum] = own[panel].scale_and_minimum;
            const Floats raised = minimum * to_floats(Ints(all_four(&x[t].offset)));
            sums[at] = fma(fma(to_floats(dots[at]), scale, raised), all(x[t].unit), sums[at]);
        });
    }
};

}  // namespace forerun
