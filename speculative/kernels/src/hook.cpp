// Puts the kernels into an unpatched ggml, which asks each "extra buffer type" about every operation before it runs
// its own kernel. The list of those is one for the process, so each thread selects the kernels for what it starts.
#include <cpuid.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>
#include <vector>

#include "interface.h"

namespace forerun {

namespace {

// Handed over by the loader, so that this library links against nothing of ggml.
struct Ggml {
    std::vector<BufferType*>& (*extra_buffer_types)();
    Buffer* (*buffer_init)(BufferType*, BufferMethods, void* context, size_t size);
    PoolFunctions pool;
    TypeTraitsOf traits_of;
    void* cpu_device;
    BufferType* plain_buffer_type;
};

enum class Packing : int { NONE, FROM_COPY, FROM_MAPPED_FILE, LOCKED };

constexpr size_t HUGE_PAGE = size_t{2} << 20;

Ggml ggml;
BufferType buffer_type;
decltype(BufferType::alloc_buffer) ggml_alloc_plain_buffer;
thread_local const Kernels* selected = nullptr;
thread_local Packing packing = Packing::NONE;
thread_local int packing_threads = 1;
thread_local bool beside_device = false;
thread_local int64_t vocabulary_size = 0;
thread_local SkippedRows skipped_logits{};

// What this thread's passes have done since it last asked. As `_Ran` in loader.py.
struct Ran {
    // The last product or attention that was left to ggml, or 0, and the type that it read.
    int32_t left, left_type;
    int32_t own_attention;
};
thread_local Ran ran{};

struct Allocation {
    const Kernels* kernels;
    void* mapping;
};

const Allocation& allocation_of(const Buffer* buffer) { return *static_cast<Allocation*>(buffer->context); }

// For the whole pages of a range.
void advise(const void* data, size_t size, int advice) {
    const auto page = static_cast<size_t>(getpagesize());
    const size_t skipped = -reinterpret_cast<uintptr_t>(data) % page;
    if (size < skipped + page) return;
    madvise(const_cast<char*>(static_cast<const char*>(data)) + skipped, (size - skipped) / page * page, advice);
}

// The system clears each new page for the thread that touches it first, and puts it on that thread's NUMA node.
bool pack_in_parallel(const Kernels& kernels, const Tensor& weight, const void* data, size_t size) {
    const int parts = std::clamp(static_cast<int>(size / HUGE_PAGE), 1, packing_threads);
    std::vector<std::future<bool>> others;
    for (int part = 1; part < parts; part++) {
        // Where no thread can be started, the part is packed when it is waited for.
        others.push_back(
            std::async(std::launch::async | std::launch::deferred, kernels.pack, weight, data, part, parts));
    }
    const bool packed = kernels.pack(weight, data, 0, parts);
    for (const auto& other : others) other.wait();
    return packed;
}

// llama.cpp sets each weight whole, once.
void set_tensor(const Buffer* buffer, Tensor* weight, const void* data, size_t offset, size_t size) {
    if (pack_in_parallel(*allocation_of(buffer).kernels, *weight, data, size)) {
        weight->extra = weight->data;
    } else {
        std::memcpy(weight->row(0) + offset, data, size);
    }
    // llama.cpp locks only the buffers that it can read itself.
    if (packing == Packing::LOCKED && mlock(weight->row(0) + offset, size)) packing = Packing::FROM_COPY;
    // llama.cpp keeps the whole file mapped, so without this a packed weight would be resident twice.
    if (packing == Packing::FROM_MAPPED_FILE) advise(data, size, MADV_DONTNEED);
}

void* get_base(const Buffer* buffer) {
    auto* mapping = static_cast<char*>(allocation_of(buffer).mapping);
    return mapping + -reinterpret_cast<uintptr_t>(mapping) % HUGE_PAGE;
}

void free_buffer(const Buffer* buffer) {
    munmap(allocation_of(buffer).mapping, buffer->size + HUGE_PAGE);
    delete &allocation_of(buffer);
}

Buffer* alloc_buffer(BufferType* type, size_t size) {
    void* mapping = mmap(nullptr, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    madvise(mapping, size + HUGE_PAGE, MADV_HUGEPAGE);
    const BufferMethods methods{free_buffer, get_base, nullptr, nullptr, set_tensor, {}};
    return ggml.buffer_init(type, methods, new Allocation{selected, mapping}, size);
}

// Attention jumps from cell to cell, which on small pages is a third slower. The KV cache is in a plain buffer.
Buffer* alloc_plain_buffer(BufferType* type, size_t size) {
    Buffer* buffer = ggml_alloc_plain_buffer(type, size);
    if (buffer && selected) advise(buffer->iface.get_base(buffer), size, MADV_HUGEPAGE);
    return buffer;
}

// A few architectures also look rows up in a matrix, or reshape it. Such a weight goes back to the file's layout.
void unpack_unless_multiplied(const Tensor& op, const Kernel* kernel) {
    for (Tensor* const& source : op.src) {
        if (!source) continue;
        Tensor& weight = source->view_src ? *source->view_src : *source;
        if (!is_packed(weight) || (kernel && &source == op.src && source == &weight)) continue;
        allocation_of(weight.buffer).kernels->unpack(weight);
        weight.extra = nullptr;
    }
}

bool may_have_kernel(const Tensor& op) {
    switch (op.op) {
        case Op::MUL_MAT:
        case Op::MUL_MAT_ID:
        case Op::FLASH_ATTN_EXT:
        case Op::SSM_CONV:
        case Op::GATED_DELTA_NET: return true;
    }
    return false;
}

bool is_product(const Tensor& op) { return op.op == Op::MUL_MAT || op.op == Op::MUL_MAT_ID; }

// Beside a device, weights keep the file's layout, so that long prompts can go to it. Packing a panel for a single
// token is then no faster than ggml, and the device has already given up the same bits.
const Kernel* choose(const Tensor& op) {
    if (!selected) return nullptr;
    if (beside_device && is_product(op) && !is_packed(*op.src[0])) {
        const int64_t tokens_each = op.ne[1] * op.ne[2] / op.src[0]->ne[2];
        if (tokens_each < 2) return nullptr;
    }
    return selected->choose(op);
}

void record(const Tensor& op, const Kernel* kernel) {
    const bool attends = op.op == Op::FLASH_ATTN_EXT;
    if (kernel) {
        ran.own_attention |= attends;
    } else if ((attends || is_product(op)) && !is_transform(op)) {
        ran.left = static_cast<int32_t>(op.op);
        ran.left_type = static_cast<int32_t>(op.src[attends ? 1 : 0]->type);
    }
}

struct Dispatch final : TensorTraits {
    // Runs before each pass on the thread that starts it. The choice reaches the other threads in the operation.
    bool work_size(int threads, Tensor* op, size_t& size) override {
        const Kernel* kernel = choose(*op);
        if (selected) record(*op, kernel);
        if (may_have_kernel(*op)) op->extra = const_cast<Kernel*>(kernel);
        if (op->op == Op::MUL_MAT) skip_rows(*op, op->ne[0] == vocabulary_size ? skipped_logits : SkippedRows{});
        unpack_unless_multiplied(*op, kernel);
        if (kernel) size = kernel->scratch_bytes(*op, threads);
        return kernel != nullptr;
    }

    bool compute_forward(ComputeParams* params, Tensor* op) override {
        if (!may_have_kernel(*op) || !op->extra) return false;
        const Team team{params->ith, params->nth, params->wdata, params->threadpool, ggml.pool};
        static_cast<const Kernel*>(op->extra)->run(team, *op);
        return true;
    }
} dispatch;

struct Hook final : ExtraBufferType {
    bool supports_op(void* /*device*/, const Tensor* op) override {
        // While it loads, llama.cpp offers each weight in an empty buffer. One that was taken can serve any operation.
        for (const Tensor* source : op->src) {
            if (source && source->buffer && source->buffer->buft == &buffer_type && source->buffer->context)
                return true;
        }
        return is_product(*op) && selected && packing != Packing::NONE && selected->choose(*op);
    }

    TensorTraits* get_tensor_traits(const Tensor* /*op*/) override { return &dispatch; }
} hook;

}  // namespace

// Which kernels this CPU can run: a bit for each, in the order of INSTRUCTION_SETS in kernel_builds.py.
FORERUN_EXPORT int forerun_instruction_sets() {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx_vnni = avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1U << 4);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    return int{avx2} | int{avx_vnni} << 1 | int{avx512} << 2 | int{avx512_vnni} << 3;
}

// Call once, before the first model loads: ggml copies the list then.
FORERUN_EXPORT void forerun_install(const void* functions) {
    ggml = *static_cast<const Ggml*>(functions);
    buffer_type.get_name = [](BufferType*) { return "CPU_PANELS"; };
    buffer_type.alloc_buffer = alloc_buffer;
    buffer_type.get_alignment = [](BufferType*) { return size_t{64}; };
    buffer_type.device = ggml.cpu_device;
    buffer_type.context = static_cast<ExtraBufferType*>(&hook);
    ggml_alloc_plain_buffer = std::exchange(ggml.plain_buffer_type->alloc_buffer, alloc_plain_buffer);
    std::vector<BufferType*>& types = ggml.extra_buffer_types();
    types.insert(types.begin(), &buffer_type);
}

// For the loads and passes that this thread starts from now on. Null leaves all to ggml.
FORERUN_EXPORT void forerun_select(const Kernels* kernels, int weights, int threads, int has_device) {
    if (kernels) kernels->prepare(ggml.traits_of);
    selected = kernels;
    packing = static_cast<Packing>(weights);
    packing_threads = threads;
    beside_device = has_device;
    vocabulary_size = 0;
}

// Whether the system has let all the weights of the present selection be locked.
FORERUN_EXPORT int forerun_locked() { return packing == Packing::LOCKED; }

FORERUN_EXPORT void forerun_take_ran(void* result) { *static_cast<Ran*>(result) = std::exchange(ran, {}); }

// Until the next selection, the logits of the tokens from `first` up to `last` are not needed.
FORERUN_EXPORT void forerun_skip_logits(int n_vocab, int first, int last) {
    vocabulary_size = n_vocab;
    skipped_logits = {first, last};
}

}  // namespace forerun
