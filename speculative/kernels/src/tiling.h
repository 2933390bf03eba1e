// Which tokens each matrix of a product multiplies.
#pragma once

#include "scratch.h"

namespace forerun {

// A token's activations, and where their product goes.
struct Column {
    const float* input;
    float* output;
};

// Columns that one matrix multiplies.
struct Tile {
    const char* matrix;
    int64_t first;
    int tokens;
};

// Sorts an operation's columns by their matrix, and cuts them into tiles. Each thread does so for itself.
class Tiling {
public:
    Tiling(const Tensor& op, int most_tokens, int thread, int threads, Scratch& scratch)
        : n_columns(op.ne[1] * op.ne[2] * op.ne[3]),
          n_matrices_(op.src[0]->ne[2] * op.src[0]->ne[3]),
          most_tokens_(most_tokens),
          op_(op),
          ends_(scratch.take_own<int64_t>(n_matrices_ + 1, thread, threads)) {
        columns = scratch.take_own<Column>(n_columns, thread, threads);
        tiles = scratch.take_own<Tile>(n_columns / most_tokens + n_matrices_, thread, threads);
    }

    void build(bool clears_skipped) {
        std::fill_n(ends_, n_matrices_ + 1, 0);
        visit([&](int64_t matrix, Column column) {
            if (matrix >= 0) {
                ends_[matrix + 1]++;
            } else if (clears_skipped) {
                std::fill_n(column.output, op_.ne[0], 0.F);
            }
        });
        const Tensor& weights = *op_.src[0];
        for (int64_t matrix = 0; matrix < n_matrices_; matrix++) {
            const int64_t start = ends_[matrix], count = ends_[matrix + 1], parts = divide_up(count, most_tokens_);
            for (int64_t part = 0; part < parts; part++) {
                const int64_t from = count * part / parts, to = count * (part + 1) / parts;
                tiles[n_tiles++] = {weights.row(0, matrix % weights.ne[2], matrix / weights.ne[2]), start + from,
                                    static_cast<int>(to - from)};
            }
            ends_[matrix + 1] += start;
        }
        visit([&](int64_t matrix, Column column) {
            if (matrix >= 0) columns[ends_[matrix]++] = column;
        });
    }

    bool has_one_tile() const {
        return op_.op == Op::MUL_MAT && n_matrices_ == 1 && 0 < n_columns && n_columns <= most_tokens_;
    }

    int64_t n_columns;
    int64_t n_tiles = 0;
    Column* columns;
    Tile* tiles;

private:
    // An expert's id is -1 where a token skips it.
    template <class Do>
    void visit(Do action) const {
        const Tensor &weights = *op_.src[0], &x = *op_.src[1];
        for (int64_t i3 = 0; i3 < op_.ne[3]; i3++) {
            for (int64_t i2 = 0; i2 < op_.ne[2]; i2++) {
                const int32_t* ids = op_.op == Op::MUL_MAT_ID ? op_.src[2]->row<int32_t>(i2) : nullptr;
                const int64_t shared = i3 * weights.ne[3] / x.ne[3] * weights.ne[2] + i2 * weights.ne[2] / x.ne[2];
                for (int64_t i1 = 0; i1 < op_.ne[1]; i1++) {
                    action(ids ? ids[i1] : shared, {x.row<float>(i1 % x.ne[1], i2, i3), op_.row<float>(i1, i2, i3)});
                }
            }
        }
    }

    int64_t n_matrices_, most_tokens_;
    const Tensor& op_;
    int64_t* ends_;
};

}  // namespace forerun
