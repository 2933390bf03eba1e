// Attention over one block of cells, in two sweeps: one for the scores, and one for the values. A query's sums depend
// only on the cells that it sees: the greatest score is exact, the weights' total is a sum of integers, and the values
// are added in the order of cells.h.
#pragma once

#include <bit>
#include <cmath>

#include "attention_tiles.h"

namespace forerun {

// Weights are relative to the score `top`. With a total of zero, no cell was seen.
struct Softmax {
    float top, total;
};

class BlockAttention {
    // Only cells that share positions can be more than this. Their scores are then computed twice.
    static constexpr int64_t MOST_CELLS = 2048;
    static constexpr intptr_t VECTORS = STRETCH / LANES;
    // A weight of one, as an integer.
    static constexpr float WHOLE = 0x1p30F;

public:
    // Queries that go through the cells together.
    static constexpr int MOST_ROWS = 96;

    BlockAttention(const Tensor& op, const SeenCells& seen, int thread, int threads, Scratch& scratch)
        : seen_(seen),
          key_width_(op.src[1]->ne[0]),
          value_width_(op.src[2]->ne[0]),
          cap_(std::bit_cast<float>(op.op_params[2])),
          scale_(std::bit_cast<float>(op.op_params[0]) / (cap_ != 0 ? cap_ : 1)),
          queries_(scratch.take_own<float>(MOST_ROWS * key_width_, thread, threads)),
          outputs_(scratch.take_own<float>(MOST_ROWS * value_width_, thread, threads)),
          scores_(scratch.take_own<float>(MOST_ROWS * MOST_CELLS, thread, threads)),
          staged_(scratch.take_own<float>(STRETCH * (std::max(key_width_, value_width_) + StagedReader::PADDING),
                                          thread, threads)) {}

    void set_query(int row, const float* query, const uint16_t* mask) {
        for (int64_t i = 0; i < key_width_; i++) queries_[row * key_width_ + i] = query[i] * scale_;
        rows_[row].mask = mask;
    }

    // Some KV heads, each with so many queries. Row `head * queries + i` is query i of a head, counted from the first.
    struct Work {
        Cache keys, values;
        int64_t first_head;
        int heads, queries;

        int rows() const { return heads * queries; }
        // The cells whose scores can be kept.
        int64_t room() const { return MOST_ROWS * MOST_CELLS / rows() / STRETCH * STRETCH; }
    };

    void sum(const Work& work) {
        for (int row = 0; row < work.rows(); row++) rows_[row].top = all(-INFINITY);
        for (int64_t start = 0; start < seen_.count; start += work.room()) find_scores(work, start);
        for (int row = 0; row < work.rows(); row++) settle_top(rows_[row]);
        sum_values(work, false);
        // Zero times NaN is NaN, so a cell that only another token sees may have spoilt an output.
        if (!all_finite(outputs_, work.rows() * value_width_)) sum_values(work, true);
    }

    // The row's sum of weighted values is at `values_of`.
    Softmax softmax_of(int row) const {
        uint64_t fixed = 0;
        for (int lane = 0; lane < LANES / 2; lane++) fixed += rows_[row].total[lane];
        return {rows_[row].greatest, static_cast<float>(fixed) / WHOLE};
    }
    const float* values_of(int row) const { return outputs_ + row * value_width_; }

private:
    struct Row {
        // The greatest score so far in each lane.
        Floats top;
        Longs total;
        const uint16_t* mask;
        float greatest;
    };

    void find_scores(const Work& work, int64_t start) {
        sweep(work, work.keys, start, [&](const Stretch& cells, auto reader, float* scores, int row, auto ahead) {
            return score(cells, reader, scores, row, work.queries, ahead);
        });
    }

    void sum_values(const Work& work, bool skips_zeros) {
        std::fill_n(outputs_, work.rows() * value_width_, 0.F);
        for (int row = 0; row < work.rows(); row++) rows_[row].total = Longs{};
        for (int64_t start = 0; start < seen_.count; start += work.room()) {
            if (skips_zeros || seen_.count > work.room()) find_scores(work, start);
            sweep(work, work.values, start, [&](const Stretch& cells, auto reader, float* scores, int row, auto ahead) {
                weigh(scores, row, work.queries);
                if (!skips_zeros) return gather(cells, reader, scores, row, work.queries, ahead);
                gather_seen(cells, reader, scores, row, work.queries);
                return ahead;
            });
        }
    }

    // Visits each head of each stretch from `start` on, as far as there is room for their scores.
    void sweep(const Work& work, const Cache& cache, int64_t start, auto visit) {
        const int heads = work.heads, queries = work.queries;
        for (int64_t first = start; first < std::min(seen_.count, start + work.room()); first += STRETCH) {
            const bool last = first + STRETCH >= seen_.count;
            const Cache& then = last ? work.values : cache;
            const Stretch cells(cache, seen_, first), next(then, seen_, last ? 0 : first + STRETCH);
            // Many queries take so long that a burst costs them less than asking in every step.
            const bool paced = next.is_run && queries <= MOST_ROWS / 2;
            Lookahead ahead(then, next, work.first_head, heads, paced ? steps_for(queries, cache.width) : 0);
            for (int head = 0; head < heads; head++) {
                if (!paced) ahead.burst(next, STRETCH * head / heads, STRETCH * (head + 1) / heads);
                const char* data = cache.at(0, work.first_head + head);
                float* scores = scores_ + (first - start) * work.rows() + intptr_t{head} * queries * STRETCH;
                const auto use = [&](auto reader) { ahead = visit(cells, reader, scores, head * queries, ahead); };
                const StagedReader staged{cache, data, cells, staged_};
                if (queries <= 2 * QUERY_TILE) {
                    with_direct_reader(cache.type, data, cells, use);
                } else if (paced) {
                    use(staged);
                } else {
                    visit(cells, staged, scores, head * queries, NoLookahead{});
                }
            }
        }
    }

    // The lookahead goes in and out by value, so that it stays in registers.
    template <class Ahead>
    [[gnu::noinline]] Ahead score(const Stretch& cells, auto reader, float* scores, int first_row, int count,
                                  Ahead ahead) {
        Row* own = rows_ + first_row;
        const float* queries = queries_ + first_row * key_width_;
        for (int i = 0; i < STRETCH; i += 4) {
            score_four(queries, count, reader.open(i, 4), key_width_, scores + i, ahead);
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
        return ahead;
    }

    // Turns scores into weights.
    void weigh(float* scores, int first_row, int count) {
        for (int row = 0; row < count; row++) {
            Row& own = rows_[first_row + row];
            UNROLLED_FOR (intptr_t v = 0; v < VECTORS; v++) {
                float* at = scores + row * STRETCH + v * LANES;
                const Floats weight = exponential(load<Floats>(at) - own.greatest);
                store(at, weight);
                const auto fixed = Longs(nearest(weight * WHOLE));
                own.total += (fixed & UINT32_MAX) + (fixed >> 32);
            }
        }
    }

    template <class Ahead>
    [[gnu::noinline]] Ahead gather(const Stretch& cells, auto reader, const float* weights, int first_row, int count,
                                   Ahead ahead) {
        const auto values = reader.open(0, cells.count);
        float* outputs = outputs_ + first_row * value_width_;
        intptr_t i = 0;
        for (; i + intptr_t{4} * LANES <= value_width_; i += intptr_t{4} * LANES) {
            add_values<4>(weights, count, values, cells.count, i, 0, outputs, value_width_, ahead);
        }
        for (intptr_t rest = 0; i + rest < value_width_; rest += LANES) {
            add_values<1>(weights, count, values, cells.count, i, rest, outputs, value_width_, ahead);
        }
        return ahead;
    }

    // The same sums, without the cells whose weight is zero.
    void gather_seen(const Stretch& cells, auto reader, const float* weights, int first_row, int count) {
        const auto values = reader.open(0, cells.count);
        for (int row = 0; row < count; row++) {
            float* output = outputs_ + (first_row + row) * value_width_;
            for (int cell = 0; cell < cells.count; cell++) {
                const float weight = weights[row * STRETCH + cell];
                for (intptr_t i = 0; weight != 0 && i < value_width_; i += LANES) {
                    store(output + i, fma(all(weight), values(cell, 0, i), load<Floats>(output + i)));
                }
            }
        }
    }

    static void settle_top(Row& row) {
        float top = -INFINITY;
        for (int lane = 0; lane < LANES; lane++) top = std::max(top, row.top[lane]);
        row.greatest = top == -INFINITY ? 0 : top;
    }

    static bool all_finite(const float* values, int64_t count) {
        int infinite = 0;
        for (int64_t i = 0; i < count; i++) infinite += !std::isfinite(values[i]);
        return infinite == 0;
    }

    static Floats hyperbolic_tangent(Floats x) {
        const Words sign = Words(x) & 0x80000000;
        const Floats decay = exponential(Floats(Words(x) ^ sign) * -2);
        return Floats(Words((1 - decay) / (1 + decay)) ^ sign);
    }

    Row rows_[MOST_ROWS];
    const SeenCells& seen_;
    int64_t key_width_, value_width_;
    float cap_, scale_;
    float *queries_, *outputs_, *scores_, *staged_;
};

}  // namespace forerun
