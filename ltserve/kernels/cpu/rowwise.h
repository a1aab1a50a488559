// The per-token ops: norms, activations, and rotary embeddings.
#pragma once

#include <numbers>

#include "kernels.h"
#include "threads.h"
#include "vec.h"

namespace lt {
namespace {

// Rows per task: a few microseconds of work, below which a second thread costs more than it saves.
constexpr int64_t kRowGrain = 4;

inline void rms_norm(const float* x, int64_t width, const float* weight, float eps, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec v = load(x + i, width - i);
    squares = fma(v, v, squares);
  }
  const float mean = sum_lanes(squares) / width;
  // An overflow would silently scale the row to zeros, so it gives NaN instead.
  const float scale = mean < kInfinity ? 1 / std::sqrt(mean + eps) : std::numeric_limits<float>::quiet_NaN();
  for (int64_t i = 0; i < width; i += kLanes)
    store(out + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
}

inline void subtract_mean(const float* x, int64_t width, float* out) {
  Vec total{};
  for (int64_t i = 0; i < width; i += kLanes) total += load(x + i, width - i);
  const float mean = sum_lanes(total) / width;
  for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(x + i, width - i) - mean, width - i);
}

void add_norm(const float* x, const float* residual, int64_t tokens, int64_t width, const float* weight,
              const float* bias, float eps, float* normed, float* sum) {
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    const int64_t row = t * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec v = load(x + row + i, width - i);
      store(sum + row + i, residual ? v + load(residual + row + i, width - i) : v, width - i);
    }
    if (!bias) return rms_norm(sum + row, width, weight, eps, normed + row);
    subtract_mean(sum + row, width, normed + row);
    rms_norm(normed + row, width, weight, eps, normed + row);
    for (int64_t i = 0; i < width; ++i) normed[row + i] += bias[i];
  });
}

// Each gate is x times the sigmoid of x (a + b x^2).
struct Gate : Activation {
  float a = alpha, b = 0;

  explicit Gate(Activation activation) : Activation(activation) {
    if (kind == geglu || kind == gelu) a = 1.5957691216f, b = a * 0.044715f;
  }

  LT_INLINE Vec inverse_sigmoid(Vec x) const { return 1 + exp(b ? -x * (a + b * x * x) : -x * a); }
  // gpt-oss caps the gate, clamps the up projection and adds one to it. Both keep a NaN.
  LT_INLINE Vec gate(Vec x) const { return kind == clamped_swiglu ? (x > limit ? splat(limit) : x) : x; }
  LT_INLINE Vec up(Vec x) const { return kind == clamped_swiglu ? 1 - gate(-gate(x)) : x; }

  LT_INLINE Vec operator()(Vec x) const {
    if (kind == softcap) return limit * tanh(x / limit);
    if (kind == relu2) return x < 0 ? Vec{} : x * x;
    return (kind == sigmoid ? splat(1) : x) / inverse_sigmoid(x);
  }
};

void gated_act(const float* gate_up, int64_t tokens, int64_t width, Activation activation, float* out) {
  parallel_for(tokens, std::max<int64_t>(kRowGrain, 8192 / (width + 1)), [&, act = Gate(activation)](int64_t t) {
    const float *gates = gate_up + act.halves() * t * width, *ups = gates + width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec y = act(act.gate(load(gates + i, width - i)));
      store(out + t * width + i, act.halves() == 2 ? y * act.up(load(ups + i, width - i)) : y, width - i);
    }
  });
}

void gated_norm(const float* x, RowView gate, int64_t tokens, const GatedNorm& norm, float* out) {
  parallel_for(tokens, kRowGrain, [&, width = norm.width](int64_t t) {
    float* const row = out + t * width;
    const auto apply_gate = [&](const float* from) {
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec z = load(gate[t] + i, width - i);
        store(row + i, load(from + i, width - i) * z / (1 + exp(-z)), width - i);
      }
    };
    if (norm.gate_first) apply_gate(x + t * width);
    for (int64_t i = 0; i < width; i += norm.group)
      rms_norm((norm.gate_first ? row : x + t * width) + i, norm.group, norm.weight + !norm.shared * i, norm.eps, row + i);
    if (!norm.gate_first) apply_gate(row);
  });
}

// Our own series, since libm's is slower and its last bit varies by version. Doubles keep large angles exact, and
// the loop around it vectorizes.
LT_INLINE void sin_cos(float angle, float& sin, float& cos) {
  constexpr double kWideRounder = 0x1.8p52;
  const double turns = angle * (0.5 * std::numbers::inv_pi);
  const double half = (turns - ((turns + kWideRounder) - kWideRounder)) * std::numbers::pi, square = half * half;
  double s = 1, c = 1;
  LT_UNROLL for (int n = 14; n > 0; n -= 2) {
    s = 1 - s * square * (1. / (n * (n + 1)));
    c = 1 - c * square * (1. / (n * (n - 1)));
  }
  s *= half;
  sin = static_cast<float>(2 * s * c);
  cos = static_cast<float>(c * c - s * s);
}

// Rotates the query and key heads of token `t`'s row, in place. A `direction` of -1 rotates them back.
inline void rotate(float* row, const Rope& rope, int64_t t, int direction) {
  const int64_t pairs = rope.pairs;
  const int32_t* const positions = rope.positions + t * std::max<int64_t>(1, rope.axes);
  const float* frequencies = rope.frequencies + positions[0] / kLongRope * pairs;
  const float position = positions[0] % kLongRope * direction;
  for (int64_t i = 0; i < pairs; i += kLanes) {
    // The angle is rounded to a float first, as it was when the model was trained.
    float angles[kLanes], sines[kLanes], cosines[kLanes];
    Vec angle = load(frequencies + i, pairs - i) * position;
    for (int64_t axis = 1; axis < rope.axes; ++axis)
      angle += load(frequencies + axis * pairs + i, pairs - i) * float(positions[axis] * direction);
    store(angles, angle);
    for (int lane = 0; lane < kLanes; ++lane) sin_cos(angles[lane], sines[lane], cosines[lane]);
    const Vec sin = load(sines) * rope.scale, cos = load(cosines) * rope.scale;
    for (int64_t h = 0; h < rope.queries + rope.keys; ++h) {
      float *first = row + h * rope.dim + i, *second = first + pairs;
      const Vec a = load(first, pairs - i), b = load(second, pairs - i);
      store(first, a * cos - b * sin, pairs - i);
      store(second, b * cos + a * sin, pairs - i);
    }
  }
}

void rope(const float* qkv, int64_t tokens, const Rope& rope, float* out) {
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    float* const row = out + t * rope.width;
    std::copy_n(qkv + t * rope.width, rope.width, row);
    for (int64_t h = 0; rope.query_norm && h < rope.queries + rope.keys; ++h) {
      float* head = row + h * rope.dim;
      rms_norm(head, rope.dim, h < rope.queries ? rope.query_norm : rope.key_norm, rope.eps, head);
    }
    rotate(row, rope, t, 1);
  });
}

}  // namespace
}  // namespace lt
