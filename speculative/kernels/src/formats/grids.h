// The IQ2 and IQ3 types. Four or eight weights name an entry in a grid of magnitudes, and each has a sign.
#pragma once

#include "../ggml_abi.h"
#include "sixteens.h"

namespace forerun {

// A run of bit fields in a block, from a bit of the word at `offset` on. None crosses a word.
struct Fields {
    int offset = 0, bits = 0, first_bit = 0;
    // So many lie side by side, and the next ones so many bits further on.
    int together = 1, apart = bits;

    INLINE Words of(Block block, int n) const {
        const int bit = first_bit + n / together * apart + n % together * bits;
        return (block.word(offset + bit / 32 * 4) >> (bit % 32)) & ((1U << bits) - 1);
    }
};

// A block starts with its f16 scale. A weight is that scale / divisor * (2 * factor + 1) * sign * magnitude.
struct GridLayout {
    Type type;
    int bytes;
    // Weights for each entry, and for each factor.
    int entry_values, factor_values;
    int divisor;
    // Eight weights have a field of signs. Where it has seven bits, the eighth makes their number even.
    Fields low_index, high_index, signs, factors;
};

template <GridLayout GRID>
struct OnGrid : Sixteens<64, 127, GRID.factor_values> {
    using Base = Sixteens<64, 127, GRID.factor_values>;
    using Base::CODES, Base::scale, Base::factor_pairs;
    static constexpr Layout LAYOUT{256, GRID.bytes};
    static constexpr int WORDS = GRID.entry_values / 4, ENTRIES = 1 << (GRID.low_index.bits + GRID.high_index.bits);
    using Entry = std::conditional_t<WORDS == 1, uint32_t, uint64_t>;
    static inline Entry grid[ENTRIES];
    Entry magnitudes[CODES / WORDS][LANES];

    // The grids are ggml's own, and are read off what it makes of blocks that name each entry.
    static void learn_grid(TypeTraitsOf traits_of) {
        for (unsigned entry = 0; entry < ENTRIES; entry++) {
            alignas(4) uint8_t block[GRID.bytes]{0x00, 0x3c};
            store(block + GRID.low_index.offset, static_cast<uint16_t>(entry % (1U << GRID.low_index.bits)));
            if (GRID.high_index.bits) block[GRID.high_index.offset] = entry >> GRID.low_index.bits;
            float values[LAYOUT.values];
            traits_of(GRID.type)->to_float(block, values, LAYOUT.values);
            uint8_t bytes[GRID.entry_values];
            for (int i = 0; i < GRID.entry_values; i++) bytes[i] = static_cast<uint8_t>(values[i] * GRID.divisor);
            grid[entry] = load<Entry>(bytes);
        }
    }

    // Plain loads look entries up faster than a vector's gather does on many CPUs.
    INLINE explicit OnGrid(Block block) {
        scale = block.f16(0) * (1.F / GRID.divisor);
        UNROLLED_FOR (int pair = 0; pair < 8; pair++) {
            const auto factor = [&](int half) INLINE_LAMBDA {
                return 2 * GRID.factors.of(block, (32 * pair + 16 * half) / GRID.factor_values) + 1;
            };
            factor_pairs[pair] = factor(0) | factor(1) << 16;
        }
        uint32_t entries[CODES / WORDS][LANES];
        UNROLLED_FOR (int n = 0; n < CODES / WORDS; n++) {
            const Words high = GRID.high_index.bits ? GRID.high_index.of(block, n) : Words{};
            store(entries[n], GRID.low_index.of(block, n) | high << GRID.low_index.bits);
        }
        ROLLED_FOR (int n = 0; n < CODES / WORDS; n++) {
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++) {
                magnitudes[n][WORDS == 1 ? lane : place_of_pair(lane)] = as_scalar(grid[entries[n][lane]]);
            }
        }
    }

    INLINE Words code(Block block, int i) const {
        static constexpr std::array<int8_t, 16> ODD{0, 8, 8, 0, 8, 0, 0, 8, 8, 0, 0, 8, 0, 8, 8, 0};
        const Words all_signs = GRID.signs.of(block, i / 2);
        Words signs = i % 2 ? all_signs >> 4 : all_signs;
        if (GRID.signs.bits == 7 && i % 2) signs |= look_up(ODD, (all_signs ^ signs) & 15);
        const auto own =
            Bytes(WORDS == 1 ? load<Words>(magnitudes[i / WORDS]) : word_of_pairs(magnitudes[i / 2], i % 2));
        const auto negative = Bytes(pick_bytes(signs, 0, 0, 0, 0) & 0x08040201);
        return Words(negative != 0 ? 64 - own : 64 + own);
    }
};

// clang-format off
//                                               bytes entry factor divisor  low index          high     signs              factors
constexpr GridLayout IQ2_XXS_GRID{Type::IQ2_XXS,  66,  8,    32,   8,       {2, 8, 0, 4, 64},  {},      {6, 7, 0, 4, 64},  {6, 4, 28, 1, 64}};
constexpr GridLayout IQ2_XS_GRID {Type::IQ2_XS,   74,  8,    16,   8,       {2, 9, 0, 1, 16},  {},      {2, 7, 9, 1, 16},  {66, 4}};
constexpr GridLayout IQ2_S_GRID  {Type::IQ2_S,    82,  8,    16,   8,       {2, 8},            {66, 2}, {34, 8},           {74, 4}};
constexpr GridLayout IQ3_XXS_GRID{Type::IQ3_XXS,  98,  4,    32,   4,       {2, 8},            {},      {66, 7, 0, 4, 32}, {66, 4, 28, 1, 32}};
constexpr GridLayout IQ3_S_GRID  {Type::IQ3_S,   110,  4,    32,   1,       {2, 8},            {66, 1}, {74, 8},           {106, 4}};
// clang-format on

using IQ2_XXS = OnGrid<IQ2_XXS_GRID>;
using IQ2_XS = OnGrid<IQ2_XS_GRID>;
using IQ2_S = OnGrid<IQ2_S_GRID>;
using IQ3_XXS = OnGrid<IQ3_XXS_GRID>;
using IQ3_S = OnGrid<IQ3_S_GRID>;

}  // namespace forerun
