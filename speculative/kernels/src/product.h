// Matrix products: MUL_MAT, and MUL_MAT_ID, where each token names the experts' matrices that multiply it.
#pragma once

#include <cmath>
#include <vector>

#include "dot.h"
#include "panel.h"
#include "scratch.h"

namespace forerun {

// The most tokens that share one unpacking of a block, and how many of them have their sums in registers at a time.
constexpr int TILE = 32, ABREAST = REGISTERS / 4;
// Up to so many tokens, a block's codes are used as they are unpacked, and never stored.
constexpr int FEW = 4;

// A token's activations, and where their product goes.
struct Column {
    const float* input;
    float* output;
};

// At most TILE columns that one matrix multiplies.
struct Tile {
    const char* matrix;
    int64_t first;
    int tokens;
};

// Sorts an operation's columns by their matrix, and cuts them into tiles. Each thread does so for itself.
class Tiling {
public:
    Tiling(const Tensor& op, int thread, int threads, Scratch& scratch)
        : n_columns(op.ne[1] * op.ne[2] * op.ne[3]),
          n_matrices_(op.src[0]->ne[2] * op.src[0]->ne[3]),
          op_(op),
          ends_(scratch.take_own<int64_t>(n_matrices_ + 1, thread, threads)) {
        columns = scratch.take_own<Column>(n_columns, thread, threads);
        tiles = scratch.take_own<Tile>(n_columns / TILE + n_matrices_, thread, threads);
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
            const int64_t start = ends_[matrix], count = ends_[matrix + 1], parts = divide_up(count, TILE);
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
        return op_.op == Op::MUL_MAT && n_matrices_ == 1 && 0 < n_columns && n_columns <= TILE;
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

    int64_t n_matrices_;
    const Tensor& op_;
    int64_t* ends_;
};

// A Format has a LAYOUT, a type of Activations, and:
// - `code(block, i)`, which unpacks the i-th of a block's CODES vectors of weights;
// - a constructor, which unpacks the block's scales;
// - `add<SIZE>(code, x, stride, sums)`, which adds the block's product with x[t] to sums[t], for SIZE tokens. If a
//   block spans several Activations, a token's next is `stride` further on.
template <class Format>
class Product {
    using Activations = typename Format::Activations;
    using Code = decltype(Format::code({}, 0));
    static constexpr Layout LAYOUT = Format::LAYOUT;
    static constexpr int64_t BLOCK_BYTES = int64_t{LAYOUT.bytes} * LANES;
    static constexpr int PARTS = LAYOUT.values / Activations::VALUES;
    // Far enough that memory stays busy while several tokens are multiplied, and near enough for the first-level cache.
    static constexpr intptr_t PREFETCH_BYTES = 6144;
    // A job's weights: enough to pay for fetching its activations.
    static constexpr int64_t JOB_BYTES = 256 << 10;
    // Each thread rounds so many activations for itself in less time than it would wait for the others.
    static constexpr int64_t FEW_ACTIVATIONS = 4096;

public:
    Product(const Tensor& op, int thread, int threads, Scratch& scratch)
        : weights_(*op.src[0]),
          skipped_(skipped_rows(op)),
          blocks_(weights_.ne[0] / LAYOUT.values),
          parts_(weights_.ne[0] / Activations::VALUES),
          tiling_(op, thread, threads, scratch),
          is_small_(tiling_.has_one_tile() && tiling_.n_columns * weights_.ne[0] <= FEW_ACTIVATIONS &&
                    static_cast<int64_t>(weights_.nb[2]) <= 2 * JOB_BYTES * threads),
          activations_(is_small_ ? scratch.take_own<Activations>(tiling_.n_columns * parts_, thread, threads)
                                 : scratch.take<Activations>(tiling_.n_columns * parts_)),
          panel_(scratch.take_own<char>(blocks_ * BLOCK_BYTES, thread, threads)) {}

    void run(const Team& team) {
        tiling_.build(team.index == 0);
        const int64_t n_tiles = tiling_.n_tiles, panels = divide_up(weights_.ne[1], LANES);
        if (is_small_) {
            ask_for_start(tiling_.tiles[0], team.first(panels));
            round_activations(0, parts_);
            return multiply_panels(tiling_.tiles[0], team.first(panels), team.last(panels));
        }
        // Memory is fastest in one long run, so with one tile each thread starts on most of its share.
        const bool streams = tiling_.has_one_tile() && skipped_.first == skipped_.last;
        const int64_t lead = streams ? panels * 3 / 4 / team.size : 0, rest = panels - lead * team.size;
        if (lead) ask_for_start(tiling_.tiles[0], lead * team.index);
        round_activations(team.first(parts_), team.last(parts_));
        const int64_t fair = rest * n_tiles / (int64_t{lead ? 2 : 4} * team.size), leads = lead ? team.size : 0;
        const int64_t length = std::max<int64_t>(1, std::min(fair, JOB_BYTES / (blocks_ * BLOCK_BYTES)));
        team.meet();
        team.deal(leads + divide_up(rest, length) * n_tiles, [&](int64_t job) {
            if (job < leads) return multiply_panels(tiling_.tiles[0], lead * job, lead * (job + 1));
            const Tile& tile = tiling_.tiles[(job - leads) % n_tiles];
            const int64_t first = lead * leads + (job - leads) / n_tiles * length;
            ask_for_start(tile, first);
            multiply_panels(tile, first, std::min(panels, first + length));
        });
    }

    static bool pack(const Tensor& weight, const void* source) {
        if (weight.ne[1] % LANES || weight.ne[0] % LAYOUT.values) return false;
        for (size_t at = 0; at < weight.nb[3] * weight.ne[3]; at += LANES * weight.nb[1]) {
            pack_panel<LAYOUT>(static_cast<const char*>(source) + at, weight.nb[1], LANES, weight.ne[0] / LAYOUT.values,
                               weight.row(0) + at);
        }
        return true;
    }

    static void unpack(const Tensor& weight) {
        std::vector<char> panel(LANES * weight.nb[1]);
        for (size_t at = 0; at < weight.nb[3] * weight.ne[3]; at += panel.size()) {
            std::memcpy(panel.data(), weight.row(0) + at, panel.size());
            unpack_panel(LAYOUT, panel.data(), weight.ne[0] / LAYOUT.values, weight.row(0) + at);
        }
    }

private:
    void ask_for_start(const Tile& tile, int64_t panel) const {
        const char* start = tile.matrix + panel * LANES * weights_.nb[1];
        for (intptr_t at = 0; at < PREFETCH_BYTES; at += CACHE_LINE) prefetch(start, at);
    }

    void multiply_panels(const Tile& tile, int64_t first, int64_t last) const {
        for (int64_t row = first * LANES; row < last * LANES; row += LANES) {
            row<skipped_.first || row + LANES> skipped_.last ? multiply(tile, row) : skip(tile, row);
        }
    }

    void round_activations(int64_t first, int64_t last) {
        for (int64_t index = 0; index < tiling_.n_tiles; index++) {
            const Tile& tile = tiling_.tiles[index];
            for (int t = 0; t < tile.tokens; t++) {
                const float* input = tiling_.columns[tile.first + t].input;
                for (int64_t part = first; part < last; part++) {
                    activations_[tile.first * parts_ + part * tile.tokens + t].fill(input + part * Activations::VALUES);
                }
            }
        }
    }

    void skip(const Tile& tile, int64_t first_row) const {
        for (int t = 0; t < tile.tokens; t++) store(tiling_.columns[tile.first + t].output + first_row, all(-INFINITY));
    }

    void multiply(const Tile& tile, int64_t first_row) const {
        const int rows = static_cast<int>(std::min<int64_t>(LANES, weights_.ne[1] - first_row));
        const char* panel = tile.matrix + first_row * weights_.nb[1];
        intptr_t ahead = PREFETCH_BYTES;
        // A weight in the file's layout is packed a panel at a time, which gives the same bits.
        if (!is_packed(weights_)) {
            pack_panel<LAYOUT>(panel, weights_.nb[1], rows, blocks_, panel_);
            ahead = reinterpret_cast<intptr_t>(panel + rows * weights_.nb[1]) - reinterpret_cast<intptr_t>(panel_);
            panel = panel_;
        }
        Floats sums[TILE];
        const Activations* x = activations_ + tile.first * parts_;
        if (tile.tokens > FEW) {
            multiply_many(panel, ahead, x, tile.tokens, sums);
        } else {
            in_tiles<FEW>(tile.tokens, [&]<int SIZE>(intptr_t) { multiply_few<SIZE>(panel, ahead, x, sums); });
        }
        for (int t = 0; t < tile.tokens; t++) {
            float* output = tiling_.columns[tile.first + t].output + first_row;
            if (rows == LANES) {
                store(output, sums[t]);
            } else {
                std::memcpy(output, &sums[t], rows * sizeof(float));
            }
        }
    }

    // Asks for a block's memory bit by bit as its codes are read, since a burst of requests would stall.
    INLINE static auto read_code(Block block, intptr_t ahead, int i) {
        constexpr int LINES = divide_up(BLOCK_BYTES, CACHE_LINE);
        for (intptr_t line = i * LINES / Format::CODES; line < (i + 1) * LINES / Format::CODES; line++) {
            prefetch(block.data + line * CACHE_LINE, ahead);
        }
        return Format::code(block, i);
    }

    // Each code is used as soon as it is unpacked.
    template <int SIZE>
    void multiply_few(const char* panel, intptr_t ahead, const Activations* x, Floats* results) const {
        Floats sums[SIZE]{};
        for (int64_t left = blocks_; left > 0; left--, panel += BLOCK_BYTES, x += intptr_t{SIZE} * PARTS) {
            const auto code = [&](int i) INLINE_LAMBDA { return read_code({panel}, ahead, i); };
            Format scales(Block{panel});
            // A long block has more scales than there are registers to spare.
            if constexpr (Format::CODES > 8) asm("" : "+m"(scales));
            scales.template add<SIZE>(StreamedCodes<decltype(code)>{code}, x, SIZE, sums);
        }
        std::copy_n(sums, SIZE, results);
    }

    // Each block is unpacked once for all tokens.
    void multiply_many(const char* panel, intptr_t ahead, const Activations* x, intptr_t tokens, Floats* sums) const {
        std::fill_n(sums, tokens, Floats{});
        for (int64_t left = blocks_; left > 0; left--, panel += BLOCK_BYTES, x += tokens * PARTS) {
            const Format scales(Block{panel});
            Code codes[Format::CODES];
            UNROLLED_FOR (int i = 0; i < Format::CODES; i++) codes[i] = read_code({panel}, ahead, i);
            in_tiles<ABREAST>(tokens, [&]<int SIZE>(intptr_t first) INLINE_LAMBDA {
                scales.template add<SIZE>(StoredCodes<Code>{codes}, x + first, tokens, sums + first);
            });
        }
    }

    const Tensor& weights_;
    SkippedRows skipped_;
    int64_t blocks_, parts_;
    Tiling tiling_;
    // Too small to share its activations or to deal its panels out, either of which makes the threads wait.
    bool is_small_;
    Activations* activations_;
    char* panel_;
};

}  // namespace forerun
