// Activations in the forms that the formats multiply. Each token is rounded alone, so its company cannot change it.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace forerun {

// A NaN among the values gives NaN.
inline float largest_magnitude(const float* x, int count) {
    __m256i top{};
    for (int i = 0; i < count; i += 8) {
        top = _mm256_max_epi32(top, _mm256_and_si256(load<__m256i>(x + i), _mm256_set1_epi32(INT32_MAX)));
    }
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256(top, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1))));
}

// Rounds COUNT values to bytes from -127 to 127, and adds up each 16 of those. Returns what a byte's unit is worth.
template <int COUNT>
float round_to_bytes(const float* x, int8_t* bytes, int* sums) {
    const float largest = largest_magnitude(x, COUNT);
    const __m256 inverse = _mm256_set1_ps(largest > 1e-30F ? INT8_MAX / largest : 0);
    for (intptr_t i = 0; i < COUNT; i += 32) {
        const auto eight = [&](int at) { return _mm256_cvtps_epi32(load<__m256>(x + i + at) * inverse); };
        const __m256i mixed =
            _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(8)), _mm256_packs_epi32(eight(16), eight(24)));
        const __m256i ordered = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        store(bytes + i, ordered);
        const __m256i raised = _mm256_sad_epu8(_mm256_xor_si256(ordered, _mm256_set1_epi8(INT8_MIN)), __m256i{});
        sums[i / 16] = static_cast<int>(raised[0] + raised[1]) + 16 * INT8_MIN;
        sums[i / 16 + 1] = static_cast<int>(raised[2] + raised[3]) + 16 * INT8_MIN;
    }
    return largest / INT8_MAX;
}

// 32 activations, for weights that are a scale times (code - ZERO).
template <int ZERO>
struct Rounded32 {
    static constexpr int VALUES = 32;
    int8_t bytes[VALUES];
    float unit;
    int32_t offset;  // -ZERO * the sum of the bytes

    void fill(const float* x) {
        int sums[2];
        unit = round_to_bytes<VALUES>(x, bytes, sums);
        offset = -ZERO * (sums[0] + sums[1]);
    }
};

// 256 activations, for weights that have a whole-number scale for each GROUP of them.
template <int GROUP>
struct Rounded256 {
    static constexpr int VALUES = 256;
    int8_t bytes[VALUES];
    int16_t sums[VALUES / GROUP];
    float unit;

    void fill(const float* x) {
        int sixteens[VALUES / 16];
        unit = round_to_bytes<VALUES>(x, bytes, sixteens);
        for (intptr_t i = 0; i < VALUES / GROUP; i++) {
            sums[i] = static_cast<int16_t>(GROUP == 16 ? sixteens[i] : sixteens[2 * i] + sixteens[2 * i + 1]);
        }
    }
};

struct RoundedToBF16 {
    static constexpr int VALUES = 8;
    uint16_t halves[VALUES];

    // To the nearest, and from a tie to the even one.
    void fill(const float* x) {
        for (int i = 0; i < VALUES; i++) {
            const auto bits = std::bit_cast<uint32_t>(x[i]);
            halves[i] = (std::isnan(x[i]) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
    }
};

struct Unrounded {
    static constexpr int VALUES = 8;
    float values[VALUES];

    void fill(const float* x) { std::copy_n(x, VALUES, values); }
};

}  // namespace forerun
