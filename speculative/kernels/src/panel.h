// A panel is LANES rows of a weight matrix, interleaved so that each vector lane holds one row. Nothing is then ever
// summed across lanes, and a row's arithmetic is the same whatever else is computed beside it.
//
// Packing only moves bytes: the field at offset n of a row's block goes to offset n * LANES of the panel's block,
// with the same field of the other rows after it. So a format reads a packed block by the offsets of the GGUF one.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace forerun {

// A format's block in the file: 32-bit words, and at most one shorter field at its start or its end.
struct Layout {
    int values;
    int bytes;
    int short_field_at = 0;
    // Whether each word is really two fields.
    bool halves = false;

    constexpr int short_field_bytes() const { return bytes % 4; }
    constexpr int first_word() const { return short_field_at == 0 ? short_field_bytes() : 0; }
    constexpr int field_bytes(int64_t offset) const {
        if (offset == short_field_at && short_field_bytes()) return short_field_bytes();
        return halves ? 2 : 4;
    }
    constexpr int word_bytes() const { return bytes - short_field_bytes(); }
};

// One packed block.
struct Block {
    const char* data;

    INLINE Words word(int offset) const { return load<Words>(field(offset)); }
    INLINE Floats f16(int offset) const { return from_f16(load<Halves>(field(offset))); }
    INLINE Ints byte(int offset) const { return signed_bytes(field(offset)) & 0xff; }
    // The two f16 numbers of a word.
    INLINE std::array<Floats, 2> f16_pair(int offset) const {
        const auto halves = split_halves(word(offset));
        return {from_f16(halves[0]), from_f16(halves[1])};
    }
    // The low or the high nibble of each byte of a word.
    INLINE Words nibbles(int offset, bool high) const { return (word(offset) >> (high ? 4 : 0)) & 0x0f0f0f0f; }
    INLINE const char* field(intptr_t offset) const { return data + offset * LANES; }
};

// Packs `count` rows. The lanes beyond them repeat the last. Meanwhile it asks for the first half of the next rows.
template <Layout LAYOUT>
void pack_panel(const char* rows, size_t stride, int count, int64_t blocks, char* panel) {
    constexpr intptr_t SHORT_AT = LAYOUT.short_field_at, SHORT = LAYOUT.short_field_bytes();
    constexpr int WORD_BYTES = LAYOUT.word_bytes();
    const char* next = rows + count * stride;
    size_t starts[LANES];
    for (int lane = 0; lane < LANES; lane++) starts[lane] = std::min(lane, count - 1) * stride;
    for (int64_t block = 0; block < blocks; block++, rows += LAYOUT.bytes, panel += intptr_t{LAYOUT.bytes} * LANES) {
        constexpr intptr_t HALF = intptr_t{LAYOUT.bytes} * LANES / 2;
        UNROLLED_FOR (intptr_t at = 0; at < HALF; at += CACHE_LINE) prefetch<2>(next, block * HALF + at);
        UNROLLED_FOR (int done = 0; done < WORD_BYTES; done += 16) {
            // The last four words may overlap those before them.
            const intptr_t offset = LAYOUT.first_word() + std::min(done, WORD_BYTES - 16);
            const auto words = transposed_words([&](int lane) { return rows + starts[lane] + offset; });
            UNROLLED_FOR (intptr_t i = 0; i < 4; i++) {
                char* to = panel + (offset + 4 * i) * LANES;
                LAYOUT.halves ? store(to, split_halves(words[i])) : store(to, words[i]);
            }
        }
        UNROLLED_FOR (int lane = 0; lane < LANES; lane++) {
            std::memcpy(panel + SHORT_AT * LANES + lane * SHORT, rows + starts[lane] + SHORT_AT, SHORT);
        }
    }
}

inline void unpack_panel(Layout layout, const char* panel, int64_t blocks, char* rows) {
    for (int64_t lane = 0; lane < LANES; lane++) {
        for (int64_t block = 0; block < blocks; block++) {
            for (int64_t offset = 0, size = 0; offset < layout.bytes; offset += size) {
                size = layout.field_bytes(offset);
                const int64_t at = block * layout.bytes + offset;
                std::memcpy(rows + lane * blocks * layout.bytes + at, panel + at * LANES + lane * size, size);
            }
        }
    }
}

}  // namespace forerun
