// The little of ggml that the kernels need. Its inner headers are not installed, so the layouts are declared here.
// A test holds each of them against llama.cpp's source, and the loader refuses any other version of ggml.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

enum class Type : int32_t {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    BF16 = 30,
    MXFP4 = 39,
};

enum class Op : int32_t {
    MUL_MAT = 28,
    MUL_MAT_ID = 29,
    FLASH_ATTN_EXT = 71,
    SSM_CONV = 73,
    GATED_DELTA_NET = 83,
};

struct TypeTraits {
    int64_t name_and_sizes[5];
    void (*to_float)(const void* blocks, float* values, int64_t count);
};
using TypeTraitsOf = const TypeTraits* (*)(Type);

struct Buffer;

struct Tensor {
    Type type;
    Buffer* buffer;
    int64_t ne[4];  // elements in each dimension
    size_t nb[4];   // bytes from one element to the next
    Op op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    void* data;
    char name[64];
    void* extra;
    char padding[8];

    template <class T = char>
    T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(static_cast<char*>(data) + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
    }
};

struct ComputeParams {
    int ith, nth;
    size_t wsize;
    void* wdata;
    void* threadpool;
    bool use_ref;
};

struct BufferType {
    const char* (*get_name)(BufferType*);
    Buffer* (*alloc_buffer)(BufferType*, size_t);
    void* alloc_buffer_n;
    size_t (*get_alignment)(BufferType*);
    void* optional[4];
    void* device;
    void* context;
};

struct BufferMethods {
    void (*free_buffer)(const Buffer*);
    void* (*get_base)(const Buffer*);
    void* init_tensor;
    void* memset_tensor;
    void (*set_tensor)(const Buffer*, Tensor*, const void*, size_t, size_t);
    void* optional[9];
};

struct Buffer {
    BufferMethods iface;
    BufferType* buft;
    void* context;
    size_t size;
};

// ggml calls these two through their virtual tables, so the order of the methods matters.
struct TensorTraits {
    virtual ~TensorTraits() = default;
    virtual bool work_size(int threads, Tensor* op, size_t& size) = 0;
    virtual bool compute_forward(ComputeParams* params, Tensor* op) = 0;
};

struct ExtraBufferType {
    virtual ~ExtraBufferType() = default;
    virtual bool supports_op(void* device, const Tensor* op) = 0;
    virtual TensorTraits* get_tensor_traits(const Tensor* op) = 0;
};

}  // namespace forerun
