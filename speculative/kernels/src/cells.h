// The KV cache's cells, and those of one block that some tokens see.
#pragma once

#include <algorithm>

#include "order.h"
#include "scratch.h"

namespace forerun {

// K or V of one stream.
struct Cache {
    const char* data;
    size_t cell_stride, head_stride, head_bytes;
    int64_t heads;
    int width;
    Type type;

    static bool readable(const Tensor& t) {
        return (t.type == Type::F16 || t.type == Type::BF16 || t.type == Type::Q8_0) && t.ne[0] % 16 == 0 &&
               t.nb[0] == (t.type == Type::Q8_0 ? 34 : 2);
    }

    Cache(const Tensor& t, int64_t stream, int64_t streams)
        : data(t.row(0, 0, stream * t.ne[3] / streams)),
          cell_stride(t.nb[1]),
          head_stride(t.nb[2]),
          head_bytes(t.nb[0] * (t.type == Type::Q8_0 ? t.ne[0] / 32 : t.ne[0])),
          heads(t.ne[2]),
          width(static_cast<int>(t.ne[0])),
          type(t.type) {}

    const char* at(int64_t cell, int64_t head) const { return data + cell * cell_stride + head * head_stride; }

    int compare(int64_t a, int64_t b) const {
        int order = 0;
        for (int64_t head = 0; head < heads && !order; head++)
            order = std::memcmp(at(a, head), at(b, head), head_bytes);
        return order;
    }
};

// An f16 for each token and column: minus infinity where the token does not see that column's cell, else a bias.
struct Mask {
    static constexpr uint16_t HIDDEN = 0xfc00;
    const char* data;
    size_t stride;
    int64_t columns;
    // Each column's cell, or null if they are the same.
    const int32_t* cells;

    const uint16_t* of(int64_t token) const { return reinterpret_cast<const uint16_t*>(data + token * stride); }

    // Whether two tokens see nearly the same cells, as neighbours in a sequence do.
    bool alike(int64_t a, int64_t b) const {
        const uint16_t *first = of(a), *second = of(b);
        int differing = 0;
        for (int64_t column = 0; column < columns; column++) differing += first[column] != second[column];
        return differing <= 32;
    }
};

struct Cell {
    int32_t index;
    // Its column in the mask, or UNMASKED if every token sees it with no bias.
    int32_t column;
    // Its position, and then for cells that share one, a hash of its key.
    uint32_t rank;

    static constexpr int32_t UNMASKED = -1;
};

// In the order of their positions. The cells of an image may share one, and those go by their content.
// A cell that only some of the tokens see has a weight of zero for the others, so it changes none of their sums.
class SeenCells {
public:
    SeenCells(int64_t columns, int thread, int threads, Scratch& scratch)
        : cells(scratch.take_own<Cell>(columns, thread, threads)) {}

    // Among the columns from `next` up to `end`, for the tokens from `first` up to `last`.
    void find(const Order::Column* next, const Order::Column* end, const Mask& mask, int64_t first, int64_t last) {
        constexpr int LONGEST_RUN = 128;
        count = 0;
        for (int run = 0; next < end; next += run) {
            for (run = 1; run < LONGEST_RUN && next + run < end && next[run].index == next->index + run;) run++;
            uint16_t seen[LONGEST_RUN]{}, biased[LONGEST_RUN]{};
            for (int64_t token = first; token < last; token++) {
                const uint16_t* row = mask.of(token) + next->index;
                for (int i = 0; i < run; i++) {
                    seen[i] |= row[i] ^ Mask::HIDDEN;
                    biased[i] |= row[i];
                }
            }
            for (int i = 0; i < run; i++) {
                const int32_t column = next[i].index, index = mask.cells ? mask.cells[column] : column;
                if (seen[i] && index >= 0)
                    cells[count++] = {index, biased[i] ? column : Cell::UNMASKED, next[i].position};
            }
        }
    }

    // Cells that are equal in all add the same terms, so their order does not matter.
    void break_ties(const Cache& keys, const Cache& values) const {
        const auto before = [&](const Cell& a, const Cell& b) {
            if (a.rank != b.rank) return a.rank < b.rank;
            const int order = keys.compare(a.index, b.index);
            return (order ? order : values.compare(a.index, b.index)) < 0;
        };
        for (int64_t start = 0, end = 1; start < count; start = end++) {
            while (end < count && cells[end].rank == cells[start].rank) end++;
            if (end - start == 1) continue;
            for (int64_t i = start; i < end; i++) cells[i].rank = hash_of(keys.at(cells[i].index, 0));
            std::sort(cells + start, cells + end, before);
        }
    }

    Cell* cells;
    int64_t count = 0;

private:
    static uint32_t hash_of(const char* key) {
        uint64_t hash = 0;
        UNROLLED_FOR (int i = 0; i < 32; i += 8) hash = (hash + load<uint64_t>(key + i)) * 0x9e3779b97f4a7c15;
        return hash >> 32;
    }
};

}  // namespace forerun
