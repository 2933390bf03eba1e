// Carves arrays out of ggml's work buffer. The same carving, done with no buffer, tells how large that must be.
#pragma once

#include <algorithm>

#include "interface.h"
#include "vectors.h"

namespace forerun {

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

class Scratch {
public:
    explicit Scratch(void* base = nullptr)
        : base_(static_cast<char*>(base)), used_(base ? -reinterpret_cast<uintptr_t>(base) % CACHE_LINE : CACHE_LINE) {}

    template <class T>
    T* take(int64_t count) {
        return take_own<T>(count, 0, 1);
    }

    // Each thread gets an array of its own.
    template <class T>
    T* take_own(int64_t count, int thread, int threads) {
        const size_t bytes = divide_up(count * int64_t{sizeof(T)}, CACHE_LINE) * CACHE_LINE, start = used_;
        used_ += bytes * threads;
        return base_ ? reinterpret_cast<T*>(base_ + start + bytes * thread) : nullptr;
    }

    size_t used() const { return used_; }

private:
    char* base_;
    size_t used_;
};

// A Job is built from (op, thread, threads, scratch) on each thread, and then run.
template <class Job>
constexpr Kernel KERNEL{
    [](const Tensor& op, int threads) {
        Scratch scratch;
        const Job job(op, 0, threads, scratch);
        return scratch.used();
    },
    [](const Team& team, const Tensor& op) {
        Scratch scratch(team.scratch);
        Job(op, team.index, team.size, scratch).run(team);
    },
};

}  // namespace forerun
