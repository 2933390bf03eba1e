// SSM_CONV with four taps, which every published model has. A lane holds a channel.
#pragma once

#include "scratch.h"

namespace forerun {

class Convolution {
public:
    static bool takes(const Tensor& op) {
        return op.src[0]->type == Type::F32 && op.src[1]->type == Type::F32 && op.src[1]->ne[0] == 4 &&
               op.ne[0] % LANES == 0;
    }

    Convolution(const Tensor& op, int /*thread*/, int /*threads*/, Scratch& /*scratch*/) : op_(op) {}

    void run(const Team& team) const {
        const Tensor &inputs = *op_.src[0], &weights = *op_.src[1];
        const int64_t groups = op_.ne[0] / LANES, last = team.last(groups) * LANES;
        for (int64_t channel = team.first(groups) * LANES; channel < last; channel += LANES) {
            const auto taps = transposed_words([&](int lane) { return weights.row(channel + lane); });
            for (int64_t sequence = 0; sequence < op_.ne[2]; sequence++) {
                for (int64_t token = 0; token < op_.ne[1]; token++) {
                    const auto window =
                        transposed_words([&](int lane) { return inputs.row<float>(channel + lane, sequence) + token; });
                    Floats sum{};
                    UNROLLED_FOR (int i = 0; i < 4; i++) sum = fma(Floats(window[i]), Floats(taps[i]), sum);
                    store(op_.row<float>(token, sequence) + channel, sum);
                }
            }
        }
    }

private:
    const Tensor& op_;
};

}  // namespace forerun
