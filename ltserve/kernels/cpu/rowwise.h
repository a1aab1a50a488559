// The per-token ops: residual add with norm, gated activations, and rotary embeddings.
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

// Each activation is x times the sigmoid of x (a + b x^2).
struct Gate {
  float a, b;
  int64_t halves;

  explicit Gate(Activation kind)
      : a(kind == Activation::swiglu ? 1 : 1.5957691216f),
        b(kind == Activation::swiglu ? 0 : a * 0.044715f),
        halves(kind == Activation::gelu ? 1 : 2) {}

  LT_INLINE Vec inverse_sigmoid(Vec x) const { return 1 + exp(b ? -x * (a + b * x * x) : -x); }
};

void gated_act(const float* gate_up, int64_t tokens, int64_t width, Activation kind, float* out) {
  parallel_for(tokens, std::max<int64_t>(kRowGrain, 8192 / (width + 1)), [&, act = Gate(kind)](int64_t t) {
    const float *gates = gate_up + act.halves * t * width, *ups = gates + width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = load(gates + i, width - i), activated = gate / act.inverse_sigmoid(gate);
      store(out + t * width + i, act.halves == 2 ? activated * load(ups + i, width - i) : activated, width - i);
    }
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

// Rotates the query and key heads of one token's row, in place.
inline void rotate(float* row, Heads heads, const float* frequencies, int32_t position) {
  for (int64_t i = 0, half = heads.dim / 2; i < half; i += kLanes) {
    // The angle is rounded to a float first, as it was when the model was trained.
    float angles[kLanes], sines[kLanes], cosines[kLanes];
    store(angles, load(frequencies + i, half - i) * static_cast<float>(position));
    for (int lane = 0; lane < kLanes; ++lane) sin_cos(angles[lane], sines[lane], cosines[lane]);
    const Vec sin = load(sines), cos = load(cosines);
    for (int64_t h = 0; h < heads.queries + heads.kv; ++h) {
      float *first = row + h * heads.dim + i, *second = first + half;
      const Vec a = load(first, half - i), b = load(second, half - i);
      store(first, a * cos - b * sin, half - i);
      store(second, b * cos + a * sin, half - i);
    }
  }
}

void rope(const float* qkv, int64_t tokens, Heads heads, const Rope& rope, float* out) {
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    float* const row = out + t * heads.width();
    std::copy_n(qkv + t * heads.width(), heads.width(), row);
    for (int64_t h = 0; rope.query_norm && h < heads.queries + heads.kv; ++h) {
      float* head = row + h * heads.dim;
      rms_norm(head, heads.dim, h < heads.queries ? rope.query_norm : rope.key_norm, rope.eps, head);
    }
    rotate(row, heads, rope.frequencies, rope.positions[t]);
  });
}

}  // namespace
}  // namespace lt
