// FLASH_ATTN_EXT. A job sums one block of cells for a group of queries, so a cell is read once for all the heads that
// share it. Whichever threads sum them, a query's blocks are joined in the order of their positions.
#pragma once

#include <atomic>
#include <thread>

#include "attention_block.h"

namespace forerun {

// How many cells have been read, counted once for each KV head. A test holds it against the cache's size.
inline std::atomic<int64_t> cells_read;

class Attention {
    // With fewer queries than this, a job waits for memory.
    static constexpr int64_t FEWEST_ROWS = 12, MOST_ROWS = BlockAttention::MOST_ROWS;

    // Queries of one stream that see nearly the same cells. Each KV head has `share_` queries for a token.
    struct Group {
        int64_t stream, first;
        int count;
    };

    // What the first thread works out for all.
    struct Schedule {
        const Order* orders;
        int64_t groups, blocks;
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
          heads_(op.src[1]->ne[2]),
          share_(q_.ne[2] / heads_),
          columns_(op.src[5] ? op.src[5]->ne[0] : op.src[1]->ne[1]),
          schedule_(scratch.take<Schedule>(1)),
          groups_(scratch.take<Group>(most_groups())),
          joined_(scratch.take<int32_t>(most_groups() * heads_)),
          softmaxes_(scratch.take<Softmax>(q_.ne[1] * q_.ne[2] * q_.ne[3])),
          seen_(columns_, thread, threads, scratch),
          block_(op, seen_, thread, threads, scratch) {}

    void run(const Team& team) {
        if (team.index == 0) plan(team.size);
        team.meet();
        const int64_t groups = schedule_->groups, jobs = groups * schedule_->blocks;
        // Heads lie side by side in a cell, so they are parted only to keep all threads busy.
        const int64_t wanted = int64_t{team.size} * (jobs > 1 && team.size > 1 ? 2 : 1);
        const int64_t bundles = std::min(heads_, divide_up(wanted, std::max<int64_t>(jobs, 1)));
        team.deal(jobs * bundles, [&](int64_t job) {
            // The last tokens see the most, so they go first.
            const int64_t bundle = job % bundles, group = groups - 1 - job / bundles % groups;
            attend(group, job / bundles / groups, heads_ * bundle / bundles, heads_ * (bundle + 1) / bundles);
        });
    }

private:
    int64_t most_groups() const { return q_.ne[3] * q_.ne[1] * divide_up(share_, FEWEST_ROWS); }

    Cache cache_of(int source, int64_t stream) const { return {*op_.src[source], stream, q_.ne[3]}; }

    Mask mask_of(int64_t stream) const {
        const Tensor &mask = *op_.src[3], *cells = op_.src[5];
        return {mask.row(0, 0, stream % mask.ne[3]), mask.nb[1], columns_,
                cells ? cells->row<int32_t>(stream) : nullptr};
    }

    void plan(int threads) const {
        const int64_t streams = q_.ne[3], tokens = q_.ne[1];
        const auto positions = [&](int64_t stream) { return CellPositions::of(*op_.src[1], cache_of(1, stream).data); };
        Order* orders = Order::kept_for(positions(0), streams);
        int64_t groups = 0, blocks = 0;
        for (int64_t stream = 0; stream < streams; stream++) {
            orders[stream].update(positions(stream), mask_of(stream).cells, columns_);
            blocks = std::max(blocks, orders[stream].blocks());
        }
        const int64_t rows = std::clamp(streams * tokens * q_.ne[2] * blocks / threads, FEWEST_ROWS, MOST_ROWS);
        for (int64_t stream = 0; stream < streams; stream++) {
            const Mask mask = mask_of(stream);
            for (int64_t first = 0, last = 1; first < tokens; first = last++) {
                while (last < tokens && mask.alike(last - 1, last)) last++;
                const int64_t queries = (last - first) * share_, parts = divide_up(queries, rows);
                for (int64_t part = 0; part < parts; part++) {
                    const int64_t from = queries * part / parts, to = queries * (part + 1) / parts;
                    groups_[groups++] = {stream, first * share_ + from, static_cast<int>(to - from)};
                }
            }
        }
        std::fill_n(joined_, groups * heads_, 0);
        *schedule_ = {orders, groups, blocks};
    }

    void attend(int64_t index, int64_t block, int64_t first_head, int64_t last_head) {
        const Group group = groups_[index];
        const Order& order = schedule_->orders[group.stream];
        if (block >= order.blocks()) return;
        const Cache keys = cache_of(1, group.stream), values = cache_of(2, group.stream);
        const Mask mask = mask_of(group.stream);
        const int64_t last_token = divide_up(group.first + group.count, share_);
        seen_.find(order.start_of(block), order.start_of(block + 1), mask, group.first / share_, last_token);
        seen_.break_ties(keys, values);
        cells_read.fetch_add(seen_.count * (last_head - first_head), std::memory_order_relaxed);
        for (int64_t head = first_head, abreast = MOST_ROWS / group.count; head < last_head; head += abreast) {
            const int heads = static_cast<int>(std::min(abreast, last_head - head));
            const auto each_row = [&](auto visit) {
                for (int row = 0; row < heads * group.count; row++) {
                    const int64_t query = group.first + row % group.count;
                    visit(row, query / share_, (head + row / group.count) * share_ + query % share_);
                }
            };
            if (seen_.count) {
                each_row([&](int row, int64_t token, int64_t own_head) {
                    block_.set_query(row, q_.row<float>(token, own_head, group.stream), mask.of(token));
                });
                block_.sum({keys, values, head, heads, group.count});
            }
            // Jobs are dealt in the order of their blocks, so the one before this is running or done.
            const std::atomic_ref<int32_t> joined(joined_[index * heads_ + head]);
            while (joined.load(std::memory_order_acquire) != block) std::this_thread::yield();
            each_row([&](int row, int64_t token, int64_t own_head) {
                Softmax& so_far = softmaxes_[(group.stream * q_.ne[2] + own_head) * q_.ne[1] + token];
                float* output = op_.row<float>(own_head, token, group.stream);
                if (block == 0) {
                    so_far = {};
                    std::fill_n(output, op_.ne[0], 0.F);
                }
                if (seen_.count) join(so_far, output, block_.softmax_of(row), block_.values_of(row));
                if (block + 1 == order.blocks()) finish(so_far, output, own_head);
            });
            joined.store(static_cast<int32_t>(block + 1), std::memory_order_release);
        }
    }

    // Adds a block's total to `so_far`. Returns the factors for the values so far, and for the block's.
    static std::array<float, 2> merge(Softmax& so_far, Softmax block) {
        const float top = so_far.total == 0 ? block.top : std::max(so_far.top, block.top);
        const Floats factors = exponential(Floats{so_far.total == 0 ? 0 : so_far.top - top, block.top - top});
        so_far = {top, so_far.total * factors[0] + block.total * factors[1]};
        return {factors[0], factors[1]};
    }

    void join(Softmax& so_far, float* output, Softmax block, const float* values) const {
        if (block.total == 0) return;
        const auto [kept, added] = merge(so_far, block);
        for (int64_t i = 0; i < op_.ne[0]; i += LANES) {
            store(output + i, fma(load<Floats>(values + i), all(added), load<Floats>(output + i) * kept));
        }
    }

    // A sink is a score that takes a share of the weight, and has no value.
    void finish(Softmax& so_far, float* output, int64_t head) const {
        if (so_far.total == 0) return;
        const float kept = op_.src[4] ? merge(so_far, {op_.src[4]->row<float>(0)[head], 1})[0] : 1;
        const float factor = kept / so_far.total;
        // Adding zero gives a zero one sign.
        for (int64_t i = 0; i < op_.ne[0]; i += LANES) store(output + i, load<Floats>(output + i) * factor + 0.F);
    }

    const Tensor &op_, &q_;
    int64_t heads_, share_, columns_;
    Schedule* schedule_;
    Group* groups_;
    // For each group and head, how many blocks have been joined.
    int32_t* joined_;
    Softmax* softmaxes_;
    SeenCells seen_;
    BlockAttention block_;
};

}  // namespace forerun
