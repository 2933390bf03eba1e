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

// A block's codes, unpacked on demand. Their offsets and shifts must be constants, so all loops are unrolled.
template <class Unpack>
struct StreamedCodes : Unpack {
    template <int GROUPS>
    INLINE static void each(auto group) {
        UNROLLED_FOR (int i = 0; i < GROUPS; i++) {
            // Groups share words. Reading one again is cheaper than the register that would keep it.
            asm volatile("" ::: "memory");
            group(i);
        }
    }
};

// A block's codes in memory. Unrolling the loop over them would only crowd the registers.
template <class Code>
struct StoredCodes {
    const Code* codes;

    INLINE Code operator()(int i) const { return codes[i]; }

    template <int GROUPS>
    INLINE static void each(auto group) {
        ROLLED_FOR (int i = 0; i < GROUPS; i++) group(i);
    }
};

// For each of SIZE tokens, adds `factor` times the dot product of N vectors of codes from `first` on, none above
// LARGEST, with that token's bytes from `offset` on. With no factor, it is one.
// The tokens take turns, so that no instruction waits for the one before it.
template <int SIZE, int N, int LARGEST, class Code, class Rounded, class... Factor>
INLINE void add_dots(Ints* dots, Code code, int first, const Rounded* x, intptr_t offset, Factor... factor) {
#if FORERUN_VNNI
    Ints parts[SIZE]{};
    UNROLLED_FOR (int i = 0; i < N; i++) {
        const Words own = code(first + i);
        UNROLLED_FOR (int t = 0; t < SIZE; t++)
            parts[t] = add_byte_products(parts[t], own, all_four(x[t].bytes + offset + intptr_t{4} * i));
    }
    UNROLLED_FOR (int t = 0; t < SIZE; t++) dots[t] += (parts[t] * ... * Ints(factor));
#else
    // So many products can be added up in 16 bits.
    constexpr int FIT = INT16_MAX / (2 * LARGEST * INT8_MAX), STEP = std::bit_floor(unsigned{std::min(FIT, 8)});
    static_assert(FIT >= 1 && N % STEP == 0);
    const Words factors[]{factor..., Words{} + 0x10001};
    Shorts parts[SIZE];
    UNROLLED_FOR (int i = 0; i < N; i++) {
        const auto own = code(first + i);
        UNROLLED_FOR (int t = 0; t < SIZE; t++) {
            const Shorts products = byte_products(own, all_four(x[t].bytes + offset + intptr_t{4} * i));
            parts[t] = in_register(i % STEP ? parts[t] + products : products);
            if ((i + 1) % STEP == 0) dots[t] = in_register(dots[t] + dot_pairs(Words(parts[t]), factors[0]));
        }
    }
#endif
}

}  // namespace forerun
