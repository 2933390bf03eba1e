// How attention reads the cells of one head. `open(first, count)` gives a function of a cell, counted from `first`, and
// an offset into it, which returns a vector of floats.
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
    size_t offsets[STRETCH];

    Stretch(const Cache& cache, const SeenCells& seen, int64_t start)
        : first(start), count(static_cast<int>(std::min(STRETCH, seen.count - start))) {
        for (int i = 0; i < STRETCH; i++) {
            const Cell& cell = seen.cells[first + std::min(i, count - 1)];
            offsets[i] = cell.index * cache.cell_stride;
            masked |= uint32_t{i >= count || cell.column != Cell::UNMASKED} << i;
        }
    }
};

// Asks for the next stretch while one is read. It goes through whole cells, as memory is fastest when read in order.
class Lookahead {
public:
    Lookahead(const Cache& cache, const SeenCells& seen, int64_t first_head, int heads)
        : data_(cache.at(0, first_head)),
          stride_(cache.cell_stride),
          cell_bytes_(static_cast<intptr_t>(heads * cache.head_bytes)),
          cell_(seen.cells + std::min(STRETCH, seen.count)),
          end_(seen.cells + seen.count) {}

    INLINE void ask_for(intptr_t bytes) {
        while (bytes > 0 && cell_ < end_) {
            const char* cell = data_ + cell_->index * stride_;
            const intptr_t start = done_, stop = std::min(cell_bytes_, start + bytes);
            for (intptr_t at = start; at < stop; at += CACHE_LINE) prefetch<2>(cell, at);
            bytes -= stop - start;
            done_ = stop < cell_bytes_ ? stop : 0;
            cell_ += stop == cell_bytes_;
        }
    }

private:
    const char* data_;
    size_t stride_;
    intptr_t cell_bytes_, done_ = 0;
    const Cell *cell_, *end_;
};

// For a few queries on an f16 cache: each vector is widened where it is used.
struct DirectReader {
    const Cache& cache;
    const char* data;
    const size_t* offsets;
    Lookahead& ahead;

    INLINE auto open(int first, int count) const {
        ahead.ask_for(count * static_cast<intptr_t>(cache.head_bytes));
        return [head = data, own = offsets + first](intptr_t cell, intptr_t i)
                   INLINE_LAMBDA { return from_f16(load<Halves>(head + own[cell] + 2 * i)); };
    }
};

// For many queries: the cells are widened once, into the first-level cache.
struct StagedReader {
    // Spreads a column over that cache's sets.
    static constexpr intptr_t PADDING = 16;
    const Cache& cache;
    const char* data;
    const size_t* offsets;
    Lookahead& ahead;
    float* staged;

    INLINE auto open(int first, int count) const {
        const intptr_t stride = cache.width + PADDING;
        for (int cell = 0; cell < count; cell++) {
            ahead.ask_for(static_cast<intptr_t>(cache.head_bytes));
            cache.read(data + offsets[first + cell], staged + cell * stride);
        }
        return [floats = staged, stride](intptr_t cell, intptr_t i)
                   INLINE_LAMBDA { return load<Floats>(floats + cell * stride + i); };
    }
};

}  // namespace forerun
