// Compiles only if ggml_abi.h says what llama.cpp's own headers say. It then calls ggml's virtual methods on our
// classes, and ends with 0 if the right ones answer.
#include <cstddef>

#include "ggml-backend-impl.h"
#include "ggml_abi.h"
#include "traits.h"

using namespace forerun;

#define SAME_FIELD(ours, own, theirs, field)                       \
    static_assert(offsetof(ours, own) == offsetof(theirs, field)); \
    static_assert(sizeof(ours::own) == sizeof(theirs::field))
#define SAME_SIZE(ours, theirs) static_assert(sizeof(ours) == sizeof(theirs))
#define TENSOR(field) SAME_FIELD(Tensor, field, ggml_tensor, field)
#define PARAMS(field) SAME_FIELD(ComputeParams, field, ggml_compute_params, field)
#define BUFFER(field) SAME_FIELD(Buffer, field, ggml_backend_buffer, field)
#define METHOD(field) SAME_FIELD(BufferMethods, field, ggml_backend_buffer_i, field)
#define TYPE_METHOD(field) SAME_FIELD(BufferType, field, ggml_backend_buffer_type_i, field)

// The test writes a line here for each Type and Op.
#include "enumerators.h"

SAME_SIZE(Tensor, ggml_tensor);
TENSOR(type); TENSOR(buffer); TENSOR(ne); TENSOR(nb); TENSOR(op); TENSOR(op_params); TENSOR(src); TENSOR(view_src);
TENSOR(data); TENSOR(extra);
SAME_FIELD(TypeTraits, to_float, ggml_type_traits, to_float);
PARAMS(ith); PARAMS(nth); PARAMS(wdata); PARAMS(threadpool);
BUFFER(iface); BUFFER(buft); BUFFER(context); BUFFER(size);
METHOD(free_buffer); METHOD(get_base); METHOD(set_tensor);
SAME_SIZE(BufferType, ggml_backend_buffer_type);
TYPE_METHOD(get_name); TYPE_METHOD(alloc_buffer); TYPE_METHOD(get_alignment);
SAME_FIELD(BufferType, device, ggml_backend_buffer_type, device);
SAME_FIELD(BufferType, context, ggml_backend_buffer_type, context);

struct Traits : TensorTraits {
    bool work_size(int threads, Tensor*, size_t& size) override { return size = threads; }
    bool compute_forward(ComputeParams*, Tensor*) override { return false; }
} traits;

struct Extra : ExtraBufferType {
    bool supports_op(void*, const Tensor*) override { return false; }
    TensorTraits* get_tensor_traits(const Tensor*) override { return &traits; }
} extra;

int main() {
    auto* theirs = reinterpret_cast<ggml::cpu::extra_buffer_type*>(&extra);
    ggml::cpu::tensor_traits* found = theirs->get_tensor_traits(nullptr);
    size_t size = 0;
    return theirs->supports_op(nullptr, nullptr) || static_cast<void*>(found) != &traits ||
           !found->work_size(7, nullptr, size) || size != 7 || found->compute_forward(nullptr, nullptr);
}
