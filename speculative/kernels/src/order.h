// The order in which attention adds up the KV cache's cells.
//
// llama.cpp puts a sequence's cells wherever there is room, and a sum of floats depends on its order. In the order of
// their positions, the same cells give the same sums wherever they lie, and that is nearly always memory's order too.
// Positions decide nothing else: with wrong ones, or with none, attention is still right.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "interface.h"

namespace forerun {

// The `extra` of the tensor that holds a cache's keys. speculative/kernels/positions.py sets it.
struct CellPositions {
    int64_t stream_bytes, cells;
    // llama.cpp's own arrays, in which an empty cell has -1.
    const int32_t* const* of_stream;

    // For a view of keys whose first cell is at `data`. Null if those are not the cells of a known cache.
    static const int32_t* of(const Tensor& keys, const char* data) {
        const Tensor* whole = keys.view_src;
        const auto* known = whole ? static_cast<const CellPositions*>(whole->extra) : nullptr;
        if (!known || static_cast<int64_t>(keys.nb[1]) * known->cells != known->stream_bytes) return nullptr;
        const int64_t offset = data - whole->row(0);
        return offset % known->stream_bytes ? nullptr : known->of_stream[offset / known->stream_bytes];
    }
};

// A mask's columns by the positions of their cells, cut into blocks. Each block is summed by itself.
class Order {
public:
    static constexpr uint32_t BLOCK_POSITIONS = 512;

    struct Column {
        uint32_t position;
        int32_t index;

        auto operator<=>(const Column&) const = default;
    };

    // Every layer of a pass has the same positions, so only the first sorts them.
    void update(const int32_t* positions, const int32_t* cells, int64_t columns) {
        now_.resize(columns);
        if (!positions) {
            std::ranges::fill(now_, 0);
        } else if (!cells) {
            std::copy_n(positions, columns, now_.begin());
        } else {
            std::transform(cells, cells + columns, now_.begin(),
                           [&](int32_t at) { return at < 0 ? -1 : positions[at]; });
        }
        if (now_ == sorted_for_ && !starts_.empty()) return;
        std::swap(now_, sorted_for_);
        columns_.resize(columns);
        for (int32_t i = 0; i < columns; i++) columns_[i] = {static_cast<uint32_t>(sorted_for_[i]), i};
        if (!std::ranges::is_sorted(columns_)) std::ranges::sort(columns_);
        starts_.assign(1, 0);
        // Empty cells come last, and stay in the last block.
        for (int32_t i = 1; i < columns && columns_[i].position <= INT32_MAX; i++) {
            if ((columns_[i].position ^ columns_[i - 1].position) >= BLOCK_POSITIONS) starts_.push_back(i);
        }
        starts_.push_back(static_cast<int32_t>(columns));
    }

    int64_t blocks() const { return std::ssize(starts_) - 1; }
    const Column* start_of(int64_t block) const { return columns_.data() + starts_[block]; }

    // One for each stream. A thread keeps those of the last few caches, as windows and drafters take turns.
    static Order* kept_for(const void* cache, int64_t streams) {
        thread_local std::array<std::pair<const void*, std::vector<Order>>, 4> kept;
        auto* const found =
            std::find_if(kept.data(), &kept.back(), [&](const auto& each) { return each.first == cache; });
        std::rotate(kept.data(), found, found + 1);
        auto& [owner, orders] = kept.front();
        owner = cache;
        orders.resize(std::max(streams, std::ssize(orders)));
        return orders.data();
    }

private:
    std::vector<int32_t> now_, sorted_for_, starts_;
    std::vector<Column> columns_;
};

}  // namespace forerun
