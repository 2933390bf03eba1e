// What the hook, which runs on any CPU, asks of the kernels, which are compiled once for each instruction set.
#pragma once

#include "ggml_abi.h"

#define FORERUN_EXPORT extern "C" __attribute__((visibility("default")))

namespace forerun {

struct PoolFunctions {
    void (*barrier)(void* pool);
    void (*chunk_set)(void* pool, int value);
    int (*chunk_add)(void* pool, int value);
};

// One thread's view of the threads that compute an operation together.
struct Team {
    int index, size;
    void* scratch;
    void* pool;
    PoolFunctions functions;

    void meet() const {
        if (index == 0) functions.chunk_set(pool, size);
        functions.barrier(pool);
    }

    // Once they have met: deals `count` jobs out to the threads, in order, as they become free.
    template <class Do>
    void deal(int64_t count, Do job) const {
        for (int64_t next = index; next < count; next = functions.chunk_add(pool, 1)) job(next);
    }

    // This thread's even share of `count` items is from `first` up to `last`.
    int64_t first(int64_t count) const { return count * index / size; }
    int64_t last(int64_t count) const { return count * (index + 1) / size; }
};

struct Kernel {
    size_t (*scratch_bytes)(const Tensor& op, int threads);
    void (*run)(const Team& team, const Tensor& op);
};

struct Kernels {
    // Null for an operation that is left to ggml.
    const Kernel* (*choose)(const Tensor& op);
    // Fills one of a weight's equal parts from the file's bytes. False, with nothing done, for a weight that must keep
    // the file's layout.
    bool (*pack)(const Tensor& weight, const void* source, int part, int parts);
    // Gives a packed weight the file's layout again.
    void (*unpack)(const Tensor& weight);
    // Must be called before any kernel runs.
    void (*prepare)(TypeTraitsOf);
};

// Rows of a product that nobody wants. They may be left as minus infinity.
struct SkippedRows {
    int32_t first, last;
};

// They travel in the last of the operation's parameters, which ggml's products do not use.
inline SkippedRows skipped_rows(const Tensor& op) { return {op.op_params[14], op.op_params[15]}; }
inline void skip_rows(Tensor& op, SkippedRows rows) {
    op.op_params[14] = rows.first;
    op.op_params[15] = rows.last;
}

// A product whose hint names a transform, which ggml computes row by row and without the matrix.
inline bool is_transform(const Tensor& op) { return op.op == Op::MUL_MAT && op.op_params[1] != 0; }

// Only the hook's own buffers leave `extra` set on a weight that reaches a kernel.
inline bool is_packed(const Tensor& weight) { return weight.extra && weight.extra == weight.data; }

}  // namespace forerun
