// Vector primitives: the only code that differs between instruction sets.
// FORERUN_LANES is 8 for AVX2 or 16 for AVX-512, and FORERUN_VNNI says whether bytes multiply into 32 bits directly.
#pragma once

// GCC 12 warns of the undefined vectors in its own AVX-512 header (its bug 105593).
#if __GNUC__ == 12
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#define UNROLLED_FOR _Pragma("GCC unroll 64") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#define INLINE [[gnu::always_inline]] inline
#define INLINE_LAMBDA __attribute__((always_inline))

namespace forerun {

constexpr int LANES = FORERUN_LANES;
constexpr int CACHE_LINE = 64;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Longs = uint64_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using Bytes = int8_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using FourFloats = float __attribute__((vector_size(16)));

template <class T>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// Stops the compiler from regrouping sums or repeating loads, either of which slows a tight loop.
template <class T>
INLINE T in_register(T x) {
#ifndef FORERUN_EMULATED
    asm volatile("" : "+v"(x));
#endif
    return x;
}

// Stops the compiler from making a gather of several loads.
template <class T>
INLINE T as_scalar(T x) {
    asm("" : "+r"(x));
    return x;
}

// The address may lie outside any object.
template <int LOCALITY = 3>
INLINE void prefetch(const void* base, intptr_t distance = 0) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + distance), 0, LOCALITY);
}

// `join` makes a register of the 16-byte parts that `part(i)` gives, and `fold` adds those parts up.
// `split_halves` gives the low 16 bits of all lanes, and the high ones.
#if FORERUN_LANES == 16
#define INTRINSIC(name) _mm512_##name
using Raw = __m512i;
using HalfRaw = __m256i;
constexpr int REGISTERS = 32;

template <class Part>
INLINE Raw join(Part part) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_set_m128i(part(1), part(0))),
                              _mm256_set_m128i(part(3), part(2)), 1);
}
INLINE FourFloats fold(Floats x) {
    const auto parts = load<std::array<FourFloats, 4>>(&x);
    return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}
INLINE Ints signed_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE std::array<Halves, 2> split_halves(Words x) {
    return {Halves(_mm512_cvtepi32_epi16(Raw(x))), Halves(_mm512_cvtepi32_epi16(Raw(x >> 16)))};
}
INLINE Words with_signs_of(Words signs, Words x) { return Words(Bytes(signs) < 0 ? -Bytes(x) : Bytes(x)); }
#else
#define INTRINSIC(name) _mm256_##name
using Raw = __m256i;
using HalfRaw = __m128i;
constexpr int REGISTERS = 16;

template <class Part>
INLINE Raw join(Part part) {
    return _mm256_set_m128i(part(1), part(0));
}
INLINE FourFloats fold(Floats x) { return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1); }
INLINE Ints signed_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE std::array<Halves, 2> split_halves(Words x) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const Raw both = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(Raw(x), _mm256_set_m128i(order, order)), 0xd8);
    return {Halves(_mm256_castsi256_si128(both)), Halves(_mm256_extracti128_si256(both, 1))};
}
INLINE Words with_signs_of(Words signs, Words x) { return Words(_mm256_sign_epi8(Raw(x), Raw(signs))); }
#endif

INLINE Floats all(float x) { return INTRINSIC(set1_ps)(x); }
// The same four bytes in every lane.
INLINE Words all_four(const void* from) { return Words(INTRINSIC(set1_epi32)(load<int32_t>(from))); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
// Gives `b` if either is NaN.
INLINE Floats max(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints nearest(Floats x) { return Ints(INTRINSIC(cvtps_epi32)(x)); }
INLINE Floats from_f16(Halves x) { return INTRINSIC(cvtph_ps)(HalfRaw(x)); }
INLINE Floats from_bf16(Halves x) { return Floats(Words(INTRINSIC(cvtepu16_epi32)(HalfRaw(x))) << 16); }
INLINE Words magnitudes(Words bytes) { return Words(INTRINSIC(abs_epi8)(Raw(bytes))); }

// Each byte of `indexes` is below 16.
INLINE Words look_up(const std::array<int8_t, 16>& table, Words indexes) {
    return Words(INTRINSIC(shuffle_epi8)(join([&](int) { return load<__m128i>(table.data()); }), Raw(indexes)));
}

// Makes each lane of these four of its own bytes, where -1 gives a zero.
INLINE Words pick_bytes(Words x, int first, int second, int third, int fourth) {
    const auto byte = [](int index, int lane) { return static_cast<char>(index < 0 ? -1 : index + 4 * lane); };
    const auto word = [&](int lane) {
        return std::bit_cast<int>(
            std::array{byte(first, lane), byte(second, lane), byte(third, lane), byte(fourth, lane)});
    };
    const __m128i order = _mm_setr_epi32(word(0), word(1), word(2), word(3));
    return Words(INTRINSIC(shuffle_epi8)(Raw(x), join([&](int) { return order; })));
}

// In each lane, the dot product of two pairs of signed 16-bit numbers.
INLINE Ints dot_pairs(Words a, Words b) { return Ints(INTRINSIC(madd_epi16)(Raw(a), Raw(b))); }

// Unsigned bytes times signed ones. With VNNI, each lane's four products are added to `sums`. Without, each two
// make a 16-bit number, which must not overflow.
#if FORERUN_VNNI
INLINE Ints add_byte_products(Ints sums, Words a, Words b) {
    return Ints(INTRINSIC(dpbusd_epi32)(Raw(sums), Raw(a), Raw(b)));
}
#else
INLINE Shorts byte_products(Words a, Words b) { return Shorts(INTRINSIC(maddubs_epi16)(Raw(a), Raw(b))); }
#endif

// Some CPUs with AVX-512 VNNI also multiply pairs of BF16 numbers, which is asked at run time to spare a fifth build.
#if FORERUN_VNNI && FORERUN_LANES == 16 && !defined(FORERUN_EMULATED)
#define FORERUN_BF16 1
inline bool has_bf16_products() { return __builtin_cpu_supports("avx512bf16"); }
INLINE Floats add_bf16_products(Floats sums, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#else
#define FORERUN_BF16 0
#endif

// Reads 16 bytes from each of LANES rows. Lane r of result i is word i of row r.
template <class Row>
INLINE std::array<Words, 4> transposed_words(Row row) {
    Raw in[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) in[i] = join([&](int part) { return load<__m128i>(row(4 * part + i)); });
    const Raw low01 = INTRINSIC(unpacklo_epi32)(in[0], in[1]), high01 = INTRINSIC(unpackhi_epi32)(in[0], in[1]);
    const Raw low23 = INTRINSIC(unpacklo_epi32)(in[2], in[3]), high23 = INTRINSIC(unpackhi_epi32)(in[2], in[3]);
    return {Words(INTRINSIC(unpacklo_epi64)(low01, low23)), Words(INTRINSIC(unpackhi_epi64)(low01, low23)),
            Words(INTRINSIC(unpacklo_epi64)(high01, high23)), Words(INTRINSIC(unpackhi_epi64)(high01, high23))};
}

// Of LANES pairs of words, the first or the second of each. The pair for a lane must lie at `place_of_pair(lane)`.
constexpr int place_of_pair(int lane) { return lane / 2 % 2 * (LANES / 2) + lane / 4 * 2 + lane % 2; }
INLINE Words word_of_pairs(const void* pairs, bool second) {
    const auto a = load<Floats>(pairs), b = load<Floats>(static_cast<const Floats*>(pairs) + 1);
    return Words(second ? INTRINSIC(shuffle_ps)(a, b, 0xdd) : INTRINSIC(shuffle_ps)(a, b, 0x88));
}

// The sum of the lanes of each of four vectors. All four are added up in the same order.
INLINE FourFloats sum_each(const Floats* x) {
    const auto pair = [](Floats a, Floats b) {
        return Floats(INTRINSIC(shuffle_ps)(a, b, 0x88)) + Floats(INTRINSIC(shuffle_ps)(a, b, 0xdd));
    };
    return fold(pair(pair(x[0], x[1]), pair(x[2], x[3])));
}

// Calls `tile<size>(first)` with the largest sizes, up to SIZE, that cover `count` items.
template <int SIZE, class Do>
INLINE void in_tiles(intptr_t count, Do tile) {
    intptr_t first = 0;
    for (; first + SIZE <= count; first += SIZE) tile.template operator()<SIZE>(first);
    if (first == count) return;
    [&]<int... LESS>(std::integer_sequence<int, LESS...>) INLINE_LAMBDA {
        (void)((count - first == LESS + 1 && (tile.template operator()<LESS + 1>(first), true)) || ...);
    }(std::make_integer_sequence<int, SIZE - 1>{});
}

// For x up to 88. Below -60 it is zero, which keeps slow subnormal numbers out of later products. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    const Ints power = nearest(x * 1.44269504F);
    const Floats whole = to_floats(power);
    const Floats rest = fma(whole, all(2.12194440e-4F), fma(whole, all(-0.693359375F), x));
    Floats series = all(1 / 720.F);
    UNROLLED_FOR (const float term : {1 / 120.F, 1 / 24.F, 1 / 6.F, 0.5F, 1.F, 1.F})
        series = fma(series, rest, all(term));
    return x < -60 ? Floats{} : Floats(Words(series) + (Words(power) << 23));
}

}  // namespace forerun
