// GATED_DELTA_NET. Each row of a head's state goes through the tokens by itself:
//
//     row *= exp(gate);  row += beta * (value - row . key) * key;  output = row . query / sqrt(width)
//
// The result holds the outputs, and then the recurrent snapshots: the state after the last token, the one before it...
#pragma once

#include <cmath>

#include "scratch.h"

namespace forerun {

class DeltaNet {
    // The rows of one job, which stay in the first-level cache from token to token.
    static constexpr int64_t ROWS = 16;

public:
    static bool takes(const Tensor& op) { return op.src[2]->ne[0] % ROWS == 0; }

    DeltaNet(const Tensor& op, int thread, int threads, Scratch& scratch)
        : op_(op), width_(op.src[2]->ne[0]), decay_(scratch.take_own<float>(width_, thread, threads)) {}

    void run(const Team& team) const {
        const Tensor& values = *op_.src[2];
        const int64_t heads = values.ne[1], each = width_ / ROWS, jobs = values.ne[3] * heads * each;
        for (int64_t job = team.first(jobs); job < team.last(jobs); job++) {
            advance(job / each / heads, job / each % heads, job % each * ROWS);
        }
    }

private:
    void advance(int64_t sequence, int64_t head, int64_t first_row) const {
        const Tensor &values = *op_.src[2], &gates = *op_.src[3];
        const int64_t heads = values.ne[1], tokens = values.ne[2], sequences = values.ne[3];
        const auto own = [&](const Tensor& t, int64_t token) {
            return t.row<float>(head % t.ne[1], token, sequence * t.ne[3] / sequences);
        };
        float* snapshots =
            op_.row<float>(sequences * tokens) + ((sequence * heads + head) * width_ + first_row) * width_;
        const float* before = op_.src[5]->row<float>(first_row, head, sequence);
        for (int64_t token = 0; token < tokens; token++) {
            // Tokens that are too early to have a snapshot work in the oldest one's place.
            const int64_t age = std::min<int64_t>(tokens - 1 - token, op_.op_params[0] - 1);
            float* after = snapshots + age * sequences * heads * width_ * width_;
            const float* gate = own(gates, token);
            for (int64_t i = 0; i < gates.ne[0]; i++) decay_[i] = std::exp(gate[i]);
            std::fill(decay_ + gates.ne[0], decay_ + width_, decay_[0]);
            const Token inputs{own(*op_.src[0], token), own(*op_.src[1], token), *own(*op_.src[4], token)};
            const float* value = own(values, token) + first_row;
            float* output = op_.row<float>(sequence * tokens + token) + head * width_ + first_row;
            for (int64_t row = 0; row < ROWS; row += 4) {
                const int64_t at = row * width_;
                store(output + row, update_four(before + at, after + at, inputs, load<FourFloats>(value + row)));
            }
            before = after;
        }
    }

    struct Token {
        const float *query, *key;
        float beta;
    };

    INLINE FourFloats update_four(const float* before, float* after, Token token, FourFloats values) const {
        const intptr_t width = width_;
        const float* decays = decay_;
        Floats recalled[4]{}, outputs[4]{}, changes[4];
        for (intptr_t i = 0; i < width; i += LANES) {
            const Floats key = load<Floats>(token.key + i) * load<Floats>(decays + i);
            UNROLLED_FOR (int r = 0; r < 4; r++)
                recalled[r] = fma(load<Floats>(before + r * width + i), key, recalled[r]);
        }
        const FourFloats change = (values - sum_each(recalled)) * token.beta;
        UNROLLED_FOR (int r = 0; r < 4; r++) changes[r] = all(change[r]);
        for (intptr_t i = 0; i < width; i += LANES) {
            const auto key = load<Floats>(token.key + i), query = load<Floats>(token.query + i);
            const auto decay = load<Floats>(decays + i);
            UNROLLED_FOR (int r = 0; r < 4; r++) {
                const Floats row = fma(changes[r], key, load<Floats>(before + r * width + i) * decay);
                store(after + r * width + i, row);
                outputs[r] = fma(row, query, outputs[r]);
            }
        }
        return sum_each(outputs) * (1 / std::sqrt(static_cast<float>(width)));
    }

    const Tensor& op_;
    int64_t width_;
    float* decay_;
};

}  // namespace forerun
