// The gradients of the ops in rowwise.h, with respect to their activations.
#pragma once

#include "rowwise.h"

namespace lt {
namespace {

// `d_residual`, unless null, is added to the result. `out` may alias `x` or `d_normed`.
inline void rms_norm_backward(const float* x, const float* d_normed, const float* d_residual, int64_t width,
                              const float* weight, float eps, float* out) {
  Vec squares{}, products{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec v = load(x + i, width - i);
    squares = fma(v, v, squares);
    products = fma(v, load(d_normed + i, width - i) * load(weight + i, width - i), products);
  }
  const float variance = sum_lanes(squares) / width + eps, scale = 1 / std::sqrt(variance);
  const float projection = sum_lanes(products) / width / variance;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec d_unit = load(d_normed + i, width - i) * load(weight + i, width - i) - load(x + i, width - i) * projection;
    store(out + i, fma(d_unit, splat(scale), d_residual ? load(d_residual + i, width - i) : Vec{}), width - i);
  }
}

void add_norm_backward(const float* sum, const float* d_normed, const float* d_sum, int64_t tokens, int64_t width,
                       const float* weight, bool centered, float eps, float* d_x) {
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    const int64_t row = t * width;
    if (!centered) return rms_norm_backward(sum + row, d_normed + row, d_sum + row, width, weight, eps, d_x + row);
    subtract_mean(sum + row, width, d_x + row);
    rms_norm_backward(d_x + row, d_normed + row, nullptr, width, weight, eps, d_x + row);
    subtract_mean(d_x + row, width, d_x + row);
    for (int64_t i = row; i < row + width; ++i) d_x[i] += d_sum[i];
  });
}

void gated_act_backward(const float* gate_up, const float* d_out, int64_t tokens, int64_t width, Activation kind,
                        float* d_gate_up) {
  parallel_for(tokens, kRowGrain, [&, act = Gate(kind)](int64_t t) {
    for (int64_t i = 0, row = act.halves * t * width; i < width; i += kLanes) {
      const Vec gate = load(gate_up + row + i, width - i);
      const Vec up = act.halves == 2 ? load(gate_up + row + width + i, width - i) : splat(1);
      const Vec sigmoid = 1 / act.inverse_sigmoid(gate), gradient = load(d_out + t * width + i, width - i) * sigmoid;
      const Vec derivative = act.a + 3 * act.b * gate * gate;
      store(d_gate_up + row + i, gradient * up * (1 + gate * (1 - sigmoid) * derivative), width - i);
      if (act.halves == 2) store(d_gate_up + row + width + i, gradient * gate, width - i);
    }
  });
}

// `qkv` is read only if there are norms.
void rope_backward(const float* qkv, const float* d_out, int64_t tokens, Heads heads, const Rope& rope, float* d_qkv) {
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    float* const row = d_qkv + t * heads.width();
    std::copy_n(d_out + t * heads.width(), heads.width(), row);
    rotate(row, heads, rope.frequencies, -rope.positions[t]);
    for (int64_t h = 0; rope.query_norm && h < heads.queries + heads.kv; ++h) {
      rms_norm_backward(qkv + t * heads.width() + h * heads.dim, row + h * heads.dim, nullptr, heads.dim,
                        h < heads.queries ? rope.query_norm : rope.key_norm, rope.eps, row + h * heads.dim);
    }
  });
}

}  // namespace
}  // namespace lt
