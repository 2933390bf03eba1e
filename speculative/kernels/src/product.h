// Matrix products: MUL_MAT, and MUL_MAT_ID, where each token names the experts' matrices that multiply it.
#pragma once

#include <cmath>
#include <vector>

#include "dot.h"
#include "panel.h"
#include "tiling.h"

namespace forerun {

// Up to so many tokens, a block's codes are used as they are unpacked, and never stored.
constexpr int FEW = 4;

// A Format has a LAYOUT, a type of Activations, and:
// - a constructor, which unpacks a block's scales;
// - `code(block, i)`, which unpacks the i-th of that block's CODES vectors of weights;
// - `add<SIZE>(own, code, x, stride, sums)`, which adds the product of each panel's block, whose scales are
//   own[panel], with x[t] to sums[t * panels + panel], for SIZE tokens. If a block spans several Activations, a token's
//   next is `stride` further on.
template <class Format>
class Product {
    using Activations = typename Format::Activations;
    using Code = decltype(Format(Block{}).code({}, 0));
    static constexpr Layout LAYOUT = Format::LAYOUT;
    static constexpr int64_t BLOCK_BYTES = int64_t{LAYOUT.bytes} * LANES;
    // Where loading an activation takes as long as multiplying it, each load serves two panels.
    static constexpr int PANELS = REGISTERS == 32 && FORERUN_VNNI && Activations::VALUES <= 32 ? 2 : 1;
    // The most tokens that share one unpacking of a block, and how many of them have their sums in registers at a time.
    static constexpr int TILE = Activations::VALUES <= 32 ? 32 : 64, ABREAST = REGISTERS / 4 / PANELS;
    // A long block is multiplied in eight groups.
    static constexpr bool IN_GROUPS = Format::CODES > 8;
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
          tiling_(op, TILE, thread, threads, scratch),
          is_small_(tiling_.has_one_tile() && tiling_.n_columns * weights_.ne[0] <= FEW_ACTIVATIONS &&
                    static_cast<int64_t>(weights_.nb[2]) <= 2 * JOB_BYTES * threads),
          activations_(is_small_ ? scratch.take_own<Activations>(tiling_.n_columns * parts_, thread, threads)
                                 : scratch.take<Activations>(tiling_.n_columns * parts_)),
          strip_(tiling_.n_columns > FEW ? int64_t{LANES} * PANELS : LANES),
          panel_(scratch.take_own<char>(PANELS * blocks_ * BLOCK_BYTES, thread, threads)) {}

    void run(const Team& team) {
        tiling_.build(team.index == 0);
        const int64_t n_tiles = tiling_.n_tiles, strips = divide_up(weights_.ne[1], strip_);
        if (is_small_) {
            ask_for_start(tiling_.tiles[0], team.first(strips));
            round_activations(0, parts_);
            return multiply_strips(tiling_.tiles[0], team.first(strips), team.last(strips));
        }
        // Memory is fastest in one long run, so with one tile each thread starts on most of its share.
        const bool streams = tiling_.has_one_tile() && skipped_.first == skipped_.last;
        const int64_t lead = streams ? strips * 3 / 4 / team.size : 0, rest = strips - lead * team.size;
        if (lead) ask_for_start(tiling_.tiles[0], lead * team.index);
        round_activations(team.first(parts_), team.last(parts_));
        const int64_t fair = rest * n_tiles / (int64_t{lead ? 2 : 4} * team.size), leads = lead ? team.size : 0;
        const int64_t length =
            std::max<int64_t>(1, std::min(fair, JOB_BYTES * LANES / (blocks_ * BLOCK_BYTES * strip_)));
        team.meet();
        team.deal(leads + divide_up(rest, length) * n_tiles, [&](int64_t job) {
            if (job < leads) return multiply_strips(tiling_.tiles[0], lead * job, lead * (job + 1));
            const Tile& tile = tiling_.tiles[(job - leads) % n_tiles];
            const int64_t first = lead * leads + (job - leads) / n_tiles * length;
            ask_for_start(tile, first);
            multiply_strips(tile, first, std::min(strips, first + length));
        });
    }

    static bool pack(const Tensor& weight, const void* source, int part, int parts) {
        if (!weight.nb[1] || weight.ne[1] % LANES || weight.ne[0] % LAYOUT.values) return false;
        const size_t bytes = LANES * weight.nb[1], panels = weight.nb[3] * weight.ne[3] / bytes;
        for (size_t at = panels * part / parts * bytes; at < panels * (part + 1) / parts * bytes; at += bytes) {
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
    void ask_for_start(const Tile& tile, int64_t strip) const {
        const char* start = tile.matrix + strip * strip_ * weights_.nb[1];
        for (intptr_t at = 0; at < PREFETCH_BYTES; at += CACHE_LINE) prefetch(start, at);
    }

    void multiply_strips(const Tile& tile, int64_t first, int64_t last) const {
        const int64_t end = std::min(last * strip_, weights_.ne[1]), step = tile.tokens > FEW ? strip_ : LANES;
        for (int64_t row = first * strip_; row < end; row += step) {
            if (row >= skipped_.first && row + step <= skipped_.last) {
                for (int t = 0; t < tile.tokens; t++)
                    std::fill_n(tiling_.columns[tile.first + t].output + row, step, -INFINITY);
            } else if (tile.tokens > FEW) {
                multiply_many(tile, row);
            } else {
                in_tiles<FEW>(tile.tokens, [&]<int SIZE>(intptr_t) { multiply_few<SIZE>(tile, row); });
            }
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

    // A packed panel, and the distance to the memory that is asked for while it is read.
    struct Panel {
        const char* data;
        intptr_t ahead;
    };

    // A weight in the file's layout is packed a panel at a time, which gives the same bits.
    Panel open(const Tile& tile, int64_t first_row, int index, int count) const {
        // Past the matrix's end, the first panel stands in, and its sums are not written.
        const int64_t wanted = first_row + int64_t{index} * LANES, row = rows_from(wanted) ? wanted : first_row;
        const char* data = tile.matrix + row * weights_.nb[1];
        if (is_packed(weights_)) return {data, PREFETCH_BYTES};
        char* packed = panel_ + index * blocks_ * BLOCK_BYTES;
        pack_panel<LAYOUT>(data, weights_.nb[1], rows_from(row), blocks_, packed);
        return {packed,
                reinterpret_cast<intptr_t>(data) + count * blocks_ * BLOCK_BYTES - reinterpret_cast<intptr_t>(packed)};
    }

    int rows_from(int64_t row) const { return static_cast<int>(std::clamp<int64_t>(weights_.ne[1] - row, 0, LANES)); }

    INLINE void write(const Tile& tile, int t, int64_t row, Floats sum) const {
        float* output = tiling_.columns[tile.first + t].output;
        const int rows = rows_from(row);
        if (rows == LANES) {
            store(output + row, sum);
        } else if (rows) {
            std::memcpy(output + row, &sum, rows * sizeof(float));
        }
    }

    // Asks for the memory that is `ahead` of one of a block's equal shares, since a burst of requests would stall.
    template <int SHARES>
    INLINE static void ask_ahead(Panel panel, int share) {
        constexpr int LINES = divide_up(BLOCK_BYTES, CACHE_LINE);
        if constexpr (LINES > SHARES) {
            constexpr intptr_t EACH = divide_up(LINES, SHARES), BYTES = BLOCK_BYTES / SHARES;
            UNROLLED_FOR (intptr_t line = 0; line < EACH; line++)
                prefetch(panel.data + share * BYTES, panel.ahead + line * CACHE_LINE);
        } else if (const intptr_t line = share * LINES / SHARES; line < (share + 1) * LINES / SHARES) {
            prefetch(panel.data + line * CACHE_LINE, panel.ahead);
        }
    }

    // Each code is used as soon as it is unpacked.
    template <int SIZE>
    [[gnu::noinline]] void multiply_few(const Tile& tile, int64_t row) const {
        Panel panel = open(tile, row, 0, 1);
        const Activations* x = activations_ + tile.first * parts_;
        Floats sums[SIZE]{};
        for (int64_t left = blocks_; left > 0; left--, panel.data += BLOCK_BYTES, x += intptr_t{SIZE} * PARTS) {
            Format scales(Block{panel.data});
            // A long block has more scales than there are registers to spare.
            if constexpr (IN_GROUPS) asm("" : "+m"(scales));
            const auto code = [&](int i) INLINE_LAMBDA {
                ask_ahead<Format::CODES>(panel, i);
                return scales.code({panel.data}, i);
            };
            Format::template add<SIZE>(&scales, StreamedCodes<decltype(code)>{code}, x, SIZE, sums);
        }
        UNROLLED_FOR (int t = 0; t < SIZE; t++) write(tile, t, row, sums[t]);
    }

    INLINE static void store_codes(const Format& scales, Panel panel, Code* codes) {
        UNROLLED_FOR (intptr_t i = 0; i < Format::CODES; i++) {
            if constexpr (!IN_GROUPS) ask_ahead<Format::CODES>(panel, static_cast<int>(i));
            codes[i * PANELS] = scales.code({panel.data}, static_cast<int>(i));
        }
    }

    // Each block is unpacked once for all tokens.
    [[gnu::noinline]] void multiply_many(const Tile& tile, int64_t row) const {
        Panel panels[PANELS];
        for (int index = 0; index < PANELS; index++) panels[index] = open(tile, row, index, PANELS);
        const intptr_t tokens = tile.tokens;
        const Activations* x = activations_ + tile.first * parts_;
        // From here on, a packed panel asks for the one that takes its place next.
        const int64_t turn = is_packed(weights_) ? std::min(blocks_, divide_up(PREFETCH_BYTES, BLOCK_BYTES)) : 0;
        Floats sums[TILE * PANELS];
        std::fill_n(sums, tokens * PANELS, Floats{});
        for (int64_t left = blocks_; left > 0; left--, x += tokens * PARTS) {
            const auto scales = [&]<int... INDEX>(std::integer_sequence<int, INDEX...>) INLINE_LAMBDA {
                return std::array{Format(Block{panels[INDEX].data})...};
            }(std::make_integer_sequence<int, PANELS>{});
            Code codes[Format::CODES * PANELS];
            UNROLLED_FOR (int index = 0; index < PANELS; index++) {
                if (left == turn) panels[index].ahead += (PANELS - 1) * blocks_ * BLOCK_BYTES;
                store_codes(scales[index], panels[index], codes + index);
            }
            in_tiles<ABREAST>(tokens, [&]<int SIZE>(intptr_t first) INLINE_LAMBDA {
                const auto ask = [&](int group) INLINE_LAMBDA {
                    UNROLLED_FOR (int index = 0; index < PANELS; index++) {
                        if (first == 0) ask_ahead<8>(panels[index], group);
                    }
                };
                const StoredCodes<Code, PANELS, decltype(ask)> stored{codes, ask};
                Format::template add<SIZE>(scales.data(), stored, x + first, tokens, sums + first * PANELS);
            });
            for (Panel& panel : panels) panel.data += BLOCK_BYTES;
        }
        for (int at = 0; at < tokens * PANELS; at++)
            write(tile, at / PANELS, row + int64_t{at % PANELS} * LANES, sums[at]);
    }

    const Tensor& weights_;
    SkippedRows skipped_;
    int64_t blocks_, parts_;
    Tiling tiling_;
    // Too small to share its activations or to deal its panels out, either of which makes the threads wait.
    bool is_small_;
    Activations* activations_;
    // The rows that are dealt out together.
    int64_t strip_;
    char* panel_;
};

}  // namespace forerun
