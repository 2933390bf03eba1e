// Stands in for the compiler's header, so that SIMDe runs the instructions that this CPU lacks.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 declares this alias with the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// It lacks these, each of which converts lane by lane. So AVX2's own does it for each half.
template <class Result, class Half, class Input, class Convert>
Result by_halves(Input input, Convert convert) {
    Half in[2];
    static_assert(sizeof in == sizeof input);
    __builtin_memcpy(in, &input, sizeof in);
    const decltype(convert(in[0])) out[]{convert(in[0]), convert(in[1])};
    return __builtin_bit_cast(Result, out);
}

#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtps_epi32(x) by_halves<__m512i, __m256>(x, [](auto h) { return _mm256_cvtps_epi32(h); })
#define _mm512_cvtph_ps(x) by_halves<__m512, __m128i>(x, [](auto h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtepu16_epi32(x) by_halves<__m512i, __m128i>(x, [](auto h) { return _mm256_cvtepu16_epi32(h); })
#define _mm512_cvtepi8_epi32(x) by_halves<__m512i, long>(x, [](long h) { return _mm256_cvtepi8_epi32(__m128i{h}); })
#define _mm512_cvtepi32_epi16(x) __m256i(__builtin_convertvector(__v16si(x), __v16hi))
