// Which kernel takes which operation. Each file in sets/ compiles this for one instruction set.
#pragma once

#include <mutex>

#include "attention.h"
#include "convolution.h"
#include "delta_net.h"
#include "formats/floats.h"
#include "formats/grids.h"
#include "formats/iq4.h"
#include "formats/mxfp4.h"
#include "formats/q2_k.h"
#include "formats/q3_k.h"
#include "formats/q4.h"
#include "formats/q4_k.h"
#include "formats/q5.h"
#include "formats/q6_k.h"
#include "formats/q8.h"
#include "product.h"
#include "short_rows.h"

namespace forerun {

struct Multiplier {
    Layout layout;
    Kernel kernel;
    bool (*pack)(const Tensor&, const void*, int, int);
    void (*unpack)(const Tensor&);
};

template <class Format>
constexpr Multiplier MULTIPLIER{Format::LAYOUT, KERNEL<Product<Format>>, Product<Format>::pack,
                                Product<Format>::unpack};

const Multiplier* multiplier_of(Type type) {
#if FORERUN_BF16
    if (type == Type::BF16 && has_bf16_products()) return &MULTIPLIER<PairedBF16>;
#endif
    switch (type) {
        case Type::F32: return &MULTIPLIER<Unquantised<Type::F32>>;
        case Type::F16: return &MULTIPLIER<Unquantised<Type::F16>>;
        case Type::BF16: return &MULTIPLIER<Unquantised<Type::BF16>>;
        case Type::Q4_0: return &MULTIPLIER<Q4_0>;
        case Type::Q4_1: return &MULTIPLIER<Q4_1>;
        case Type::Q5_0: return &MULTIPLIER<Q5_0>;
        case Type::Q5_1: return &MULTIPLIER<Q5_1>;
        case Type::Q8_0: return &MULTIPLIER<Q8_0>;
        case Type::Q2_K: return &MULTIPLIER<Q2_K>;
        case Type::Q3_K: return &MULTIPLIER<Q3_K>;
        case Type::Q4_K: return &MULTIPLIER<Q4_K>;
        case Type::Q5_K: return &MULTIPLIER<Q5_K>;
        case Type::Q6_K: return &MULTIPLIER<Q6_K>;
        case Type::IQ2_XXS: return &MULTIPLIER<IQ2_XXS>;
        case Type::IQ2_XS: return &MULTIPLIER<IQ2_XS>;
        case Type::IQ2_S: return &MULTIPLIER<IQ2_S>;
        case Type::IQ3_XXS: return &MULTIPLIER<IQ3_XXS>;
        case Type::IQ3_S: return &MULTIPLIER<IQ3_S>;
        case Type::IQ4_NL: return &MULTIPLIER<IQ4_NL>;
        case Type::IQ4_XS: return &MULTIPLIER<IQ4_XS>;
        case Type::MXFP4: return &MULTIPLIER<MXFP4>;
    }
    return nullptr;
}

const Kernel* choose_product(const Tensor& op) {
    const Tensor &weights = *op.src[0], &x = *op.src[1];
    const Multiplier* multiplier = multiplier_of(weights.type);
    const bool plain_ids = op.op == Op::MUL_MAT || op.src[2]->nb[0] == sizeof(int32_t);
    if (!multiplier || is_transform(op) || !plain_ids || x.type != Type::F32 || x.nb[0] != sizeof(float))
        return nullptr;
    if (weights.ne[0] > 0 && weights.ne[0] % multiplier->layout.values == 0) return &multiplier->kernel;
    return ShortRows::takes(weights) ? &KERNEL<ShortRows> : nullptr;
}

const Kernel* choose(const Tensor& op) {
    switch (op.op) {
        case Op::MUL_MAT:
        case Op::MUL_MAT_ID: return choose_product(op);
        case Op::FLASH_ATTN_EXT: return Attention::takes(op) ? &KERNEL<Attention> : nullptr;
        case Op::SSM_CONV: return Convolution::takes(op) ? &KERNEL<Convolution> : nullptr;
        case Op::GATED_DELTA_NET: return DeltaNet::takes(op) ? &KERNEL<DeltaNet> : nullptr;
    }
    return nullptr;
}

void prepare(TypeTraitsOf traits_of) {
    static std::once_flag learnt;
    std::call_once(learnt, [&] {
        for (const auto learn :
             {IQ2_XXS::learn_grid, IQ2_XS::learn_grid, IQ2_S::learn_grid, IQ3_XXS::learn_grid, IQ3_S::learn_grid})
            learn(traits_of);
    });
}

constexpr Kernels KERNELS{
    choose,
    [](const Tensor& weight, const void* source, int part, int parts) {
        return multiplier_of(weight.type)->pack(weight, source, part, parts);
    },
    [](const Tensor& weight) { multiplier_of(weight.type)->unpack(weight); },
    prepare,
};

FORERUN_EXPORT int64_t forerun_cells_read() { return cells_read; }

FORERUN_EXPORT const Kernels* forerun_kernels() { return &KERNELS; }

}  // namespace forerun
