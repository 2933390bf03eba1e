// Exact dot products of weights' codes with rounded activations. A vector of codes holds four for each row.
#pragma once

#include "vectors.h"

namespace forerun {

// The CPU multiplies unsigned bytes by signed ones. With VNNI, signed weights are raised by SIGNED_ZERO. Without it
// that would overflow 16 bits, so their signs move to the activations.
// A factor is made from an unsigned byte or a signed half of each lane: 32 bits with VNNI, and twice 16 without.
#if FORERUN_VNNI
constexpr int SIGNED_ZERO = 128;
INLINE Words signed_code(Words weights) { return weights ^ 0x80808080; }
INLINE Words byte_as_factor(Words bytes, int i) { return pick_bytes(bytes, i, -1, -1, -1); }
INLINE Words half_as_factor(Words halves, int i) { return Words(Ints(halves << (i ? 0 : 16)) >> 16); }
#else
constexpr int SIGNED_ZERO = 0;
struct SignedCode {
    Words magnitudes, signs;
};
INLINE SignedCode signed_code(Words weights) { return {magnitudes(weights), weights}; }
INLINE Shorts byte_products(SignedCode code, Words x) {
    return byte_products(code.magnitudes, with_signs_of(code.signs, x));
}
INLINE Words byte_as_factor(Words bytes, int i) { return pick_bytes(bytes, i, -1, i, -1); }
INLINE Words half_as_factor(Words halves, int i) { return pick_bytes(halves, 2 * i, 2 * i + 1, 2 * i, 2 * i + 1); }
#endif

// The codes of one panel's block, unpacked on demand. Their offsets and shifts must be constants, so all loops are
// unrolled.
template <class Unpack>
struct StreamedCodes {
    static constexpr int PANELS = 1;
    Unpack unpack;

    INLINE auto operator()(int /*panel*/, int i) const { return unpack(i); }

    template <int GROUPS>
    INLINE static void each(auto group) {
        UNROLLED_FOR (int i = 0; i < GROUPS; i++) {
            // Groups share words. Reading one again is cheaper than the register that would keep it.
            asm volatile("" ::: "memory");
            group(i);
        }
    }
};

// The codes of several panels' blocks, in memory. Unrolling the loop over them would only crowd the registers.
template <class Code, int COUNT, class Meanwhile>
struct StoredCodes {
    static constexpr int PANELS = COUNT;
    const Code* codes;
    // Called before each group.
    Meanwhile meanwhile;

    INLINE Code operator()(int panel, int i) const { return codes[i * PANELS + panel]; }

    template <int GROUPS>
    INLINE void each(auto group) const {
        ROLLED_FOR (int i = 0; i < GROUPS; i++) {
            meanwhile(i);
            group(i);
        }
    }
};

// Calls `visit(panel, token, index of their sum)`.
template <int PANELS, int SIZE>
INLINE void each_sum(auto visit) {
    UNROLLED_FOR (int i = 0; i < SIZE * PANELS; i++) visit(i % PANELS, i / PANELS, i);
}

// For each panel and each of SIZE tokens, adds `factor(panel)` times the dot product of N vectors of codes from `first`
// on, none above LARGEST, with that token's bytes from `offset` on. With no factor, it is one.
// The tokens take turns, so that no instruction waits for the one before it.
template <int SIZE, int N, int LARGEST, class Codes, class Rounded, class... Factor>
INLINE void add_dots(Ints* dots, Codes code, int first, const Rounded* x, intptr_t offset, Factor... factor) {
    constexpr int PANELS = Codes::PANELS;
#if FORERUN_VNNI
    Ints parts[SIZE * PANELS]{};
    UNROLLED_FOR (int i = 0; i < N; i++) {
        Words own[PANELS];
        UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) own[panel] = code(panel, first + i);
        each_sum<PANELS, SIZE>([&](int panel, int t, int at) INLINE_LAMBDA {
            parts[at] = add_byte_products(parts[at], own[panel], all_four(x[t].bytes + offset + intptr_t{4} * i));
        });
    }
    each_sum<PANELS, SIZE>([&]([[maybe_unused]] int panel, int /*t*/, int at)
                               INLINE_LAMBDA { dots[at] += (parts[at] * ... * Ints(factor(panel))); });
#else
    // So many products can be added up in 16 bits.
    constexpr int FIT = INT16_MAX / (2 * LARGEST * INT8_MAX), STEP = std::bit_floor(unsigned{std::min(FIT, N)});
    static_assert(FIT >= 1 && N % STEP == 0 && PANELS == 1);
    const Words factors[]{factor(0)..., Words{} + 0x10001};
    Shorts parts[SIZE];
    UNROLLED_FOR (int i = 0; i < N; i++) {
        const auto own = code(0, first + i);
        UNROLLED_FOR (int t = 0; t < SIZE; t++) {
            const Shorts products = byte_products(own, all_four(x[t].bytes + offset + intptr_t{4} * i));
            parts[t] = in_register(i % STEP ? parts[t] + products : products);
            if ((i + 1) % STEP == 0) dots[t] = in_register(dots[t] + dot_pairs(Words(parts[t]), factors[0]));
        }
    }
#endif
}

// The dot product of so many pairs of 16-bit numbers in each lane with a token's sums of groups.
template <int PAIRS>
INLINE Ints dot_with_sums(const Words* pairs, const int16_t* sums) {
    Ints dot{};
    UNROLLED_FOR (intptr_t i = 0; i < PAIRS; i++) dot += dot_pairs(pairs[i], all_four(sums + 2 * i));
    return dot;
}

}  // namespace forerun
