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

    template <int SIZE>
    INLINE void add(auto code, const Activations* x, intptr_t /*stride*/, Floats* sums) const {
        Ints dots[SIZE]{};
        add_dots<SIZE, CODES, LARGEST>(dots, code, 0, x, 0);
        UNROLLED_FOR (int t = 0; t < SIZE; t++) {
            sums[t] = fma(to_floats(ZERO ? dots[t] + x[t].offset : dots[t]), scale * x[t].unit, sums[t]);
        }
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

    template <int SIZE>
    INLINE void add(auto code, const Activations* x, intptr_t /*stride*/, Floats* sums) const {
        const auto [scale, minimum] = scale_and_minimum;
        Ints dots[SIZE]{};
        add_dots<SIZE, CODES, LARGEST>(dots, code, 0, x, 0);
        UNROLLED_FOR (int t = 0; t < SIZE; t++) {
            const Floats raised = minimum * to_floats(Ints(all_four(&x[t].offset)));
            sums[t] = fma(fma(to_floats(dots[t]), scale, raised), all(x[t].unit), sums[t]);
        }
    }
};

}  // namespace forerun
