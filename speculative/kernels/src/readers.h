// How attention reads the cells of one head. `open(first, count)` gives a function of a cell, counted from `first`, and
// of two offsets into it, which returns a vector of floats. The first offset is a multiple of 32, so where the second
// is a constant, the vectors of a quantised block share its scale.
#pragma once

#include "cells.h"

namespace forerun {

// Cells that are read at a time. A query's scores for them lie side by side.
constexpr intptr_t STRETCH = 32;

// So many of the seen cells. The last stretch is padded with its last cell.
struct Stretch {
    int64_t first;
    int count;
    // A bit for each cell that is padding, or whose mask must be read.
    uint32_t masked = 0;
    // Whether they follow each other in memory.
    bool is_run = true;
    intptr_t offsets[STRETCH];

    Stretch(const Cache& cache, const SeenCells& seen, int64_t start)
        : first(start), count(static_cast<int>(std::min(STRETCH, seen.count - start))) {
        for (int i = 0; i < STRETCH; i++) {
            const Cell& cell = seen.cells[first + std::min(i, count - 1)];
            offsets[i] = cell.index * static_cast<intptr_t>(cache.cell_stride);
            masked |= uint32_t{i >= count || cell.column != Cell::UNMASKED} << i;
            is_run &= i >= count || cell.index == seen.cells[first].index + i;
        }
    }
};

// Asks for the next stretch a little in each step of a product, as memory is fastest in order and a burst would stall.
class Lookahead {
public:
    // Each head takes so many steps. With none, only `burst` asks for anything.
    Lookahead(const Cache& cache, const Stretch& next, int64_t first_head, int heads, int64_t steps)
        : at_(reinterpret_cast<intptr_t>(cache.at(0, first_head)) + next.offsets[0]),
          bytes_(static_cast<intptr_t>(heads * cache.head_bytes)),
          gap_(static_cast<intptr_t>(cache.cell_stride) - bytes_),
          end_(gap_ ? at_ + bytes_ : INTPTR_MAX),
          step_(steps ? divide_up(STRETCH * bytes_, heads * steps) : 0) {}

    INLINE void advance() {
        prefetch<2>(nullptr, at_);
        prefetch<2>(nullptr, at_ + CACHE_LINE);
        at_ += step_;
        if (at_ >= end_) [[unlikely]] {
            at_ += gap_;
            end_ += bytes_ + gap_;
        }
    }

    void burst(const Stretch& next, intptr_t first, intptr_t last) const {
        for (intptr_t i = first; i < last; i++) {
            const intptr_t cell = at_ + next.offsets[i] - next.offsets[0];
            for (intptr_t line = 0; line < bytes_; line += CACHE_LINE) prefetch<2>(nullptr, cell + line);
        }
    }

private:
    // The wanted heads take `bytes_` of each cell, and the others a `gap_`.
    intptr_t at_, bytes_, gap_, end_, step_;
};

struct NoLookahead {
    void advance() const {}
};

// For a few queries: each vector is widened where it is used.
template <Type TYPE>
struct DirectReader {
    const char* data;
    const Stretch& cells;

    INLINE auto open(int first, int /*count*/) const {
        return [head = data, own = cells.offsets + first](intptr_t cell, intptr_t start, intptr_t i) INLINE_LAMBDA {
            const intptr_t at = TYPE == Type::Q8_0 ? (start >> 5) * 34 + (i >> 5) * 34 : 2 * (start + i);
            const char* from = head + own[cell] + at;
            if constexpr (TYPE == Type::F16) return from_f16(load<Halves>(from));
            if constexpr (TYPE == Type::BF16) return from_bf16(load<Halves>(from));
            return to_floats(signed_bytes(from + 2 + (i & 31))) * from_f16(Halves{} + load<uint16_t>(from));
        };
    }
};

INLINE void with_direct_reader(Type type, const char* data, const Stretch& cells, auto use) {
    if (type == Type::F16) return use(DirectReader<Type::F16>{data, cells});
    if (type == Type::BF16) return use(DirectReader<Type::BF16>{data, cells});
    use(DirectReader<Type::Q8_0>{data, cells});
}

// For many queries: the cells are widened once, into the first-level cache.
struct StagedReader {
    // Spreads a column over that cache's sets.
    static constexpr intptr_t PADDING = 16;
    const Cache& cache;
    const char* data;
    const Stretch& cells;
    float* staged;

    INLINE auto open(int first, int count) const {
        const intptr_t width = cache.width, stride = width + PADDING;
        with_direct_reader(cache.type, data, cells, [&](auto direct) INLINE_LAMBDA {
            const auto read = direct.open(first, count);
            for (int cell = 0; cell < count; cell++) {
                float* out = staged + cell * stride;
                intptr_t i = 0;
                for (; i + 32 <= width; i += 32) {
                    UNROLLED_FOR (intptr_t j = 0; j < 32; j += LANES) store(out + i + j, read(cell, i, j));
                }
                for (; i < width; i += LANES) store(out + i, read(cell, 0, i));
            }
        });
        return [floats = staged, stride](intptr_t cell, intptr_t start, intptr_t i)
                   INLINE_LAMBDA { return load<Floats>(floats + cell * stride + start + i); };
    }
};

}  // namespace forerun
