// FLASH_ATTN_EXT, in two sweeps over the cells: one for the scores, and one for the values. A query's output depends
// only on the cells that it sees: the greatest score is exact, the weights' total is a sum of integers, and the values
// are added in the order of cells.h.
#pragma once

#include <bit>
#include <cmath>

#include "attention_tiles.h"
#include "readers.h"

namespace forerun {

class Attention {
    // Queries that go through the cells together, and the scores that a thread may keep for them.
    static constexpr int64_t MOST_ROWS = 96, FEWEST_ROWS = 12, MOST_SCORES = 4 << 20;
    static constexpr intptr_t VECTORS = STRETCH / LANES;
    // A weight of one, as an integer.
    static constexpr float WHOLE = 0x1p30F;

    // Queries of one stream that see nearly the same cells. Each KV head has `share_` queries for a token.
    struct Group {
        int64_t stream, first;
        int count;

        bool operator==(const Group&) const = default;
    };

public:
    static bool takes(const Tensor& op) {
        const Tensor &q = *op.src[0], &k = *op.src[1], &v = *op.src[2], *mask = op.src[3];
        const bool alibi = std::bit_cast<float>(op.op_params[1]) > 0;
        return q.type == Type::F32 && Cache::readable(k) && Cache::readable(v) && k.ne[2] == v.ne[2] && mask &&
               mask->type == Type::F16 && mask->ne[2] == 1 && !alibi;
    }

    Attention(const Tensor& op, int thread, int threads, Scratch& scratch)
        : op_(op),
          q_(*op.src[0]),
          key_width_(op.src[1]->ne[0]),
          value_width_(op.src[2]->ne[0]),
          share_(q_.ne[2] / op.src[1]->ne[2]),
          columns_(op.src[5] ? op.src[5]->ne[0] : op.src[1]->ne[1]),
          most_rows_(std::clamp(MOST_SCORES / columns_, FEWEST_ROWS, MOST_ROWS)),
          cap_(std::bit_cast<float>(op.op_params[2])),
          seen_(columns_, thread, threads, scratch),
          queries_(scratch.take_own<float>(most_rows_ * key_width_, thread, threads)),
          outputs_(scratch.take_own<float>(most_rows_ * value_width_, thread, threads)),
          scores_(scratch.take_own<float>(most_rows_ * (columns_ + STRETCH), thread, threads)),
          staged_(scratch.take_own<float>(STRETCH * (std::max(key_width_, value_width_) + StagedReader::PADDING),
                                          thread, threads)) {}

    void run(const Team& team) {
        const int64_t streams = q_.ne[3], heads = op_.src[1]->ne[2], queries = q_.ne[1] * share_;
        // With more threads than heads, the queries are divided further.
        const int64_t wanted = std::min(queries, divide_up(team.size, streams * heads));
        const int64_t spans = std::max(divide_up(queries, most_rows_), wanted);
        const int64_t jobs_each = spans > wanted ? 8 : 1;
        const int64_t bundles =
            std::min(heads, team.size * jobs_each / std::gcd(team.size * jobs_each, streams * spans));
        team.deal(streams * spans * bundles, [&](int64_t job) {
            // The last tokens see the most, so they go first.
            const int64_t bundle = job % bundles, span = spans - 1 - job / bundles % spans,
                          stream = job / bundles / spans;
            const Mask mask = mask_of(stream);
            const int64_t last = queries * (span + 1) / spans;
            for (int64_t first = queries * span / spans, end = 0; first < last; first = end) {
                int64_t token = first / share_ + 1;
                while (token * share_ < last && mask.alike(token - 1, token)) token++;
                end = std::min(last, token * share_);
                attend({stream, first, static_cast<int>(end - first)}, heads * bundle / bundles,
                       heads * (bundle + 1) / bundles);
            }
        });
    }

private:
    Mask mask_of(int64_t stream) const {
        const Tensor &mask = *op_.src[3], *cells = op_.src[5];
        return {mask.row(0, 0, stream % mask.ne[3]), mask.nb[1], columns_,
                cells ? cells->row<int32_t>(stream) : nullptr};
    }

    void attend(Group group, int64_t first_head, int64_t last_head) {
        // Heads lie side by side in a cell, so a few queries go through several of them at once.
        const int64_t abreast = most_rows_ / group.count;
        for (int64_t head = first_head; head < last_head; head += abreast) {
            const int heads = static_cast<int>(std::min(abreast, last_head - head));
            if (sweep(group, head, heads)) continue;
            // Zero times NaN is NaN, so a cell that only another token sees may have spoilt the output.
            for (int i = 0; i < group.count; i++) sweep({group.stream, group.first + i, 1}, head, heads);
        }
    }

    // Row `head * group.count + i` is the group's query i for that head. Returns whether all outputs are finite.
    bool sweep(Group group, int64_t first_head, int heads) {
        const Cache keys(*op_.src[1], group.stream, q_.ne[3]), values(*op_.src[2], group.stream, q_.ne[3]);
        const Mask mask = mask_of(group.stream);
        if (group != sorted_for_) {
            seen_.find(mask, group.first / share_, (group.first + group.count - 1) / share_ + 1, keys, values);
            sorted_for_ = group;
        }
        const int rows = heads * group.count;
        const float scale = std::bit_cast<float>(op_.op_params[0]) / (cap_ != 0 ? cap_ : 1);
        for (int row = 0; row < rows; row++) {
            const int64_t query = group.first + row % group.count, token = query / share_;
            const int64_t head = (first_head + row / group.count) * share_ + query % share_;
            const float* own = q_.row<float>(token, head, group.stream);
            for (int64_t i = 0; i < key_width_; i++) queries_[row * key_width_ + i] = own[i] * scale;
            const float sink = op_.src[4] ? op_.src[4]->row<float>(0)[head] : -INFINITY;
            rows_[row] = {all(sink), Longs{}, mask.of(token), op_.row<float>(head, token, group.stream), sink};
        }
        through_cells(keys, first_head, heads, group.count, [&](const Stretch& cells, int row, auto reader) {
            score(cells, reader, row, group.count, rows);
        });
        for (int row = 0; row < rows; row++) settle_top(rows_[row]);
        std::fill_n(outputs_, rows * value_width_, 0.F);
        through_cells(values, first_head, heads, group.count, [&](const Stretch& cells, int row, auto reader) {
            gather(cells, reader, row, group.count, rows);
        });
        bool finite = true;
        for (int row = 0; row < rows; row++) finite &= finish(row);
        return finite;
    }

    // Calls `visit(stretch, first row, reader)` for each stretch of cells and each head.
    void through_cells(const Cache& cache, int64_t first_head, int heads, int queries, auto visit) const {
        Lookahead ahead(cache, seen_, first_head, heads);
        for (int64_t first = 0; first < seen_.count; first += STRETCH) {
            const Stretch cells(cache, seen_, first);
            for (int head = 0; head < heads; head++) {
                const char* data = cache.at(0, first_head + head);
                if (cache.type == Type::F16 && queries <= 2 * QUERY_TILE) {
                    visit(cells, head * queries, DirectReader{cache, data, cells.offsets, ahead});
                } else {
                    visit(cells, head * queries, StagedReader{cache, data, cells.offsets, ahead, staged_});
                }
            }
        }
    }

    void score(const Stretch& cells, auto reader, int first_row, int count, int rows) {
        float* scores = scores_ + cells.first * rows + first_row * STRETCH;
        Row* own = rows_ + first_row;
        for (int i = 0; i < STRETCH; i += 4) {
            score_four(queries_ + first_row * key_width_, count, reader.open(i, 4), key_width_, scores + i);
        }
        for (intptr_t i = 0; cap_ != 0 && i < count * STRETCH; i += LANES) {
            store(scores + i, cap_ * hyperbolic_tangent(load<Floats>(scores + i)));
        }
        for (uint32_t left = cells.masked; left; left &= left - 1) {
            const int i = std::countr_zero(left);
            for (int row = 0; row < count; row++) {
                const uint16_t bias =
                    i < cells.count ? own[row].mask[seen_.cells[cells.first + i].column] : Mask::HIDDEN;
                float& score = scores[row * STRETCH + i];
                score = bias == Mask::HIDDEN ? -INFINITY : score + _cvtsh_ss(bias);
            }
        }
        for (int row = 0; row < count; row++) {
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) {
                own[row].top = max(load<Floats>(scores + row * STRETCH + v * LANES), own[row].top);
            }
        }
    }

    void gather(const Stretch& cells, auto reader, int first_row, int count, int rows) {
        float* weights = scores_ + cells.first * rows + first_row * STRETCH;
        for (int row = 0; row < count; row++) {
            Row& own = rows_[first_row + row];
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) {
                float* at = weights + row * STRETCH + v * LANES;
                const Floats weight = exponential(load<Floats>(at) - own.top);
                store(at, weight);
                const auto fixed = Longs(nearest(weight * WHOLE));
                own.total += (fixed & UINT32_MAX) + (fixed >> 32);
            }
        }
        const auto values = reader.open(0, cells.count);
        float* outputs = outputs_ + first_row * value_width_;
        intptr_t i = 0;
        for (; i + intptr_t{4} * LANES <= value_width_; i += intptr_t{4} * LANES) {
            add_values<4>(weights, count, values, cells.count, i, outputs, value_width_);
        }
        for (; i < value_width_; i += LANES)
            add_values<1>(weights, count, values, cells.count, i, outputs, value_width_);
    }

    bool finish(int row) const {
        const Row& own = rows_[row];
        uint64_t fixed = 0;
        for (int lane = 0; lane < LANES / 2; lane++) fixed += own.total[lane];
        const float total = static_cast<float>(fixed) / WHOLE + std::exp(own.sink - own.top[0]);
        const float inverse = total > 0 ? 1 / total : 0;
        int infinite = 0;
        for (int64_t i = 0; i < value_width_; i++) {
            // Adding zero gives a zero one sign.
            own.output[i] = outputs_[row * value_width_ + i] * inverse + 0.F;
            infinite += !std::isfinite(own.output[i]);
        }
        return infinite == 0;
    }

    struct Row {
        Floats top;
        Longs total;
        const uint16_t* mask;
        float* output;
        // A score that takes a share of the weight, and has no value.
        float sink;
    };

    // Puts the greatest score in every lane.
    static void settle_top(Row& row) {
        float top = -INFINITY;
        for (int lane = 0; lane < LANES; lane++) top = std::max(top, row.top[lane]);
        row.top = all(top == -INFINITY ? 0 : top);
    }

    static Floats hyperbolic_tangent(Floats x) {
        const Words sign = Words(x) & 0x80000000;
        const Floats decay = exponential(Floats(Words(x) ^ sign) * -2);
        return Floats(Words((1 - decay) / (1 + decay)) ^ sign);
    }

    Row rows_[MOST_ROWS];
    const Tensor &op_, &q_;
    int64_t key_width_, value_width_, share_, columns_, most_rows_;
    float cap_;
    SeenCells seen_;
    Group sorted_for_{};
    float *queries_, *outputs_, *scores_, *staged_;
};

}  // namespace forerun
