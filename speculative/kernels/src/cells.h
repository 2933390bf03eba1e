// The KV cache's cells that some tokens see, in an order that depends on the cells' content alone.
//
// llama.cpp puts a sequence's cells wherever there is room, and a sum of floats depends on its order. Sorted by
// content, the same cells are added up in the same order wherever they lie. A cell that only other tokens see may
// stand between them: its weight is zero, so it changes no sum.
#pragma once

#include <algorithm>
#include <numeric>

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

    INLINE void read(const char* in, float* out) const {
        if (type == Type::F16) {
            for (intptr_t i = 0; i < width; i += 16) {
                UNROLLED_FOR (intptr_t j = i; j < i + 16; j += LANES)
                    store(out + j, from_f16(load<Halves>(in + 2 * j)));
            }
        } else if (type == Type::BF16) {
            for (intptr_t i = 0; i < width; i += LANES) store(out + i, from_bf16(load<Halves>(in + 2 * i)));
        } else {
            for (int i = 0; i < width; i += 32, in += 34) {
                const float scale = _cvtsh_ss(load<uint16_t>(in));
                UNROLLED_FOR (int j = 0; j < 32; j += LANES)
                    store(out + i + j, to_floats(signed_bytes(in + 2 + j)) * scale);
            }
        }
    }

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
    uint32_t hash;
    int32_t index;
    // Its column in the mask, or UNMASKED if every token sees it with no bias.
    int32_t column;

    static constexpr int32_t UNMASKED = -1;
};

class SeenCells {
public:
    SeenCells(int64_t columns, int thread, int threads, Scratch& scratch)
        : cells(scratch.take_own<Cell>(columns, thread, threads)),
          spare_(scratch.take_own<Cell>(columns, thread, threads)),
          seen_(scratch.take_own<uint16_t>(columns, thread, threads)),
          biased_(scratch.take_own<uint16_t>(columns, thread, threads)) {}

    // For the tokens from `first` up to `last`.
    void find(const Mask& mask, int64_t first, int64_t last, const Cache& keys, const Cache& values) {
        const int64_t columns = mask.columns;
        std::fill_n(seen_, columns, 0);
        std::fill_n(biased_, columns, 0);
        for (int64_t token = first; token < last; token++) {
            const uint16_t* row = mask.of(token);
            for (int64_t column = 0; column < columns; column++) {
                seen_[column] |= row[column] ^ Mask::HIDDEN;
                biased_[column] |= row[column];
            }
        }
        count = 0;
        for (int32_t column = 0; column < columns; column++) {
            const int32_t index = mask.cells ? mask.cells[column] : column;
            if (seen_[column] && index >= 0) cells[count++] = {0, index, biased_[column] ? column : Cell::UNMASKED};
        }
        for (int64_t i = 0; i < count; i++) {
            prefetch(keys.at(cells[std::min(i + 16, count - 1)].index, 0));
            cells[i].hash = hash_of(keys.at(cells[i].index, 0));
        }
        sort_by_digit(cells, spare_, 0);
        sort_by_digit(spare_, cells, DIGIT_BITS);
        break_ties(keys, values);
    }

    Cell* cells;
    int64_t count = 0;

private:
    static constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS;

    static uint32_t hash_of(const char* key) {
        uint64_t hash = 0;
        UNROLLED_FOR (int i = 0; i < 32; i += 8) hash = (hash + load<uint64_t>(key + i)) * 0x9e3779b97f4a7c15;
        return hash >> (64 - 2 * DIGIT_BITS);
    }

    void sort_by_digit(const Cell* from, Cell* to, int shift) const {
        int32_t starts[DIGITS]{};
        for (int64_t i = 0; i < count; i++) starts[(from[i].hash >> shift) % DIGITS]++;
        std::exclusive_scan(starts, starts + DIGITS, starts, 0);
        for (int64_t i = 0; i < count; i++) to[starts[(from[i].hash >> shift) % DIGITS]++] = from[i];
    }

    // Cells that are equal in all add the same terms, so their order does not matter.
    void break_ties(const Cache& keys, const Cache& values) const {
        const auto before = [&](const Cell& a, const Cell& b) {
            const int order = keys.compare(a.index, b.index);
            return (order ? order : values.compare(a.index, b.index)) < 0;
        };
        for (int64_t start = 0, end = 1; start < count; start = end++) {
            while (end < count && cells[end].hash == cells[start].hash) end++;
            if (end - start > 1) std::sort(cells + start, cells + end, before);
        }
    }

    Cell* spare_;
    uint16_t *seen_, *biased_;
};

}  // namespace forerun
