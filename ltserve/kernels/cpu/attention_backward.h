// Attention's backward pass for a range of one sequence's queries. The softmax is recomputed from keys and values
// rounded as in the KV cache, and gradients pass straight through that rounding.
#pragma once

#include <vector>

#include "attention.h"
#include "dense.h"

namespace lt {
namespace {

// The operands of the gradients' matmuls. `along` prepares a row whose sum runs along it, in place, and `across` rows
// whose sums run down their columns. Both take whole panels of columns.
#if defined(LT_BF16_DOT)

struct GradientLine : DotLine {
  static void along(float* row, int64_t columns) {
    for (int64_t i = 0; i < columns; i += kPanel) store(row + i / 2, round(load(row + i), load(row + i + kHalf)));
  }
  static void across(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
    constexpr Shorts kZip = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                             8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    for (int64_t r = 0; r < rows; r += 2) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        const Vec both = round(load(from[r] + i), r + 1 < rows ? load(from[r + 1] + i) : Vec{});
        store(to[r / 2] + i, _mm512_permutexvar_epi16((__m512i)kZip, (__m512i)both));
      }
    }
  }
};

#else

struct GradientLine : FloatLine {
  static void along(float*, int64_t) {}
  static void across(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
    for (int64_t r = 0; r < rows; ++r) std::copy_n(from[r], columns, to[r]);
  }
};

#endif

class AttentionBackward {
 public:
  AttentionBackward(const float* qkv, const float* d_out, Heads heads, const Path& path, float* d_qkv, float* d_sinks)
      : qkv_(qkv),
        d_out_(d_out),
        d_qkv_(d_qkv),
        d_sinks_(d_sinks),
        heads_(heads),
        path_(path),
        dim_(round_up(heads.dim, kPanel)),
        keys_(path.reach_of(path.end - 1) + 1),
        length_(round_up(keys_, kPanel)),
        rows_((path.end - path.first) * heads.group()),
        scale_(scale_of(heads)) {}

  // Parallelizes over queries and then over keys, so that each gradient has one writer and a fixed summation order.
  void run() {
    thread_local Scratch<> kept;
    const int64_t count = path_.heads, first = path_.first_head, panels = length_ / kPanel;
    const int64_t tiles = ceil_div(rows_, kQueryRows);
    scratch_ = kept.reserve(count * head_floats());
    parallel_for(count * panels, [&](int64_t i) { gather(first + i / panels, i % panels * kPanel); });
    parallel_for(count * tiles, [&](int64_t i) { query_gradients(first + i / tiles, i % tiles * kQueryRows); });
    parallel_for(count * panels, [&](int64_t i) { key_value_gradients(first + i / panels, i % panels * kPanel); });
  }

 private:
  static constexpr int64_t kBlock = 96;  // of a long sum, so that both operands stay in L1 for all the tiles

  static constexpr int64_t kStep = GradientLine::kStep;
  static_assert(kQueryRows % kStep == 0);

  // The scratch buffers of one KV head. A row is one query head of one token. All but `keys_t`, which gives the scores,
  // are operands from `across`.
  struct Buffers {
    Rows<float> keys;               // [position][dim]
    Rows<float> keys_t, values_t;   // [panel of positions][dim][kPanel]
    Rows<float> queries, d_out;     // [row][dim]
    Rows<float> weights, d_scores;  // [panel of positions][row][kPanel], since the keys' gradients read them by panel
  };

  int64_t row_steps() const { return ceil_div(rows_, kStep); }
  int64_t panel_floats() const { return row_steps() * kPanel + 16; }  // a power of two would fill one cache set
  int64_t head_floats() const {
    return (length_ + 2 * (length_ / kStep + row_steps())) * dim_ + 2 * length_ / kPanel * panel_floats();
  }

  Buffers buffers(int64_t head) const {
    float* next = scratch_ + (head - path_.first_head) * head_floats();
    const auto take = [&](int64_t rows, int64_t stride) {
      return Rows<float>{std::exchange(next, next + rows * stride), stride};
    };
    const int64_t panels = length_ / kPanel;
    return {take(length_ / kStep, dim_), take(panels, dim_ * kPanel),  take(panels, dim_ / kStep * kPanel),
            take(row_steps(), dim_),     take(row_steps(), dim_),      take(panels, panel_floats()),
            take(panels, panel_floats())};
  }

  int64_t position_of(int64_t row) const { return path_.first + row / heads_.group(); }
  int64_t value_head(int64_t head) const { return heads_.queries + (heads_.sides() - 1) * heads_.kv + head; }
  int64_t offset_of(int64_t position, int64_t head) const {
    return path_.rows[position] * heads_.width() + head * heads_.dim;
  }

  // Writes a key or value, rounded as in the KV cache and padded with zeros.
  void as_cached(int64_t position, int64_t head, float* out) const {
    std::fill_n(out, dim_, 0.f);
    if (position >= keys_) return;
    const float* vector = qkv_ + offset_of(position, head);
    const float scale = path_.fp8 ? fp8_scale(vector, heads_.dim) : 1;
    for (int64_t d = 0; d < heads_.dim; d += kLanes) {
      const Vec v = load(vector + d, heads_.dim - d);
      if (path_.fp8) {
        uint8_t codes[2 * kLanes] = {};
        Vec rounded, unused;
        store(codes, Fp8Line::encode(v / scale));
        decode_fp8(codes, rounded, unused);
        store(out + d, rounded * (scale * kFp8Rescale));
      } else {
        store(out + d, widen(narrow(v)));
      }
    }
  }

  void gather(int64_t head, int64_t first) const {
    const Buffers s = buffers(head);
    thread_local Scratch<> scratch;
    const Rows<float> keys{scratch.reserve(2 * kPanel * dim_), dim_}, values = keys.from(kPanel);
    for (int64_t i = 0; i < kPanel; ++i) {
      as_cached(first + i, heads_.queries + head, keys[i]);
      as_cached(first + i, value_head(head), values[i]);
    }
    GradientLine::across({keys.data, dim_}, kPanel, dim_, s.keys.from(first / kStep));
    for (int64_t d = 0, panel = first / kPanel; d < dim_; d += kPanel) {
      alignas(64) float square[kPanel * kPanel];
      transpose_panel({keys.data + d, dim_}, {s.keys_t[panel] + d * kPanel, kPanel});
      transpose_panel({values.data + d, dim_}, {square, kPanel});
      GradientLine::across({square, kPanel}, kPanel, kPanel, {s.values_t[panel] + d / kStep * kPanel, kPanel});
    }
  }

  void query_gradients(int64_t head, int64_t first) const {
    const Buffers s = buffers(head);
    const int64_t rows = std::min(kQueryRows, rows_ - first), group = heads_.group(), dim = heads_.dim;
    const int64_t seen = path_.reach_of(position_of(first + rows - 1)) + 1;
    const int64_t length = round_up(seen, kPanel), stride = length + 16;
    thread_local Scratch<> scratch;
    const Rows<float> weights{scratch.reserve(rows * (2 * stride + 3 * dim_)), stride}, d_scores = weights.from(rows);
    const Rows<float> queries{d_scores[rows], dim_}, d_out = queries.from(rows), d_queries = d_out.from(rows);
    std::fill(queries.data, d_queries[rows], 0.f);
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t position = position_of(first + r), query = head * group + (first + r) % group;
      const float* const from = qkv_ + offset_of(position, query);
      for (int64_t d = 0; d < dim; ++d) queries[r][d] = from[d] * scale_;
      std::copy_n(d_out_ + (path_.rows[position] * heads_.queries + query) * dim, dim, d_out[r]);
    }
    GradientLine::across({queries.data, dim_}, rows, dim_, s.queries.from(first / kStep));
    GradientLine::across({d_out.data, dim_}, rows, dim_, s.d_out.from(first / kStep));
    for (int64_t r = 0; r < rows; ++r) GradientLine::along(d_out[r], dim_);
    for (int64_t i = 0; i < length; i += kPanel) {
      const Rows<const float> keys{s.keys_t[i / kPanel], kPanel}, values{s.values_t[i / kPanel], kPanel};
      multiply_dense({{queries.data, dim_}, keys, dim, {weights.data + i, stride}, false}, rows, kPanel);
      multiply_dense<GradientLine>({{d_out.data, dim_}, values, ceil_div(dim, kStep), {d_scores.data + i, stride}, false},
                                   rows, kPanel);
    }
    std::vector<float> d_cap(heads_.softcap ? length : 0);  // the soft cap's derivative at each score
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t position = position_of(first + r), query = head * group + (first + r) % group;
      for (int64_t i = 0; i < std::ssize(d_cap); i += kLanes) {
        const Vec capped = tanh(load(weights[r] + i) / heads_.softcap);
        store(weights[r] + i, heads_.softcap * capped);
        store(&d_cap[i], 1 - capped * capped);
      }
      std::fill_n(weights[r], heads_.first_visible(position), -kInfinity);
      const float sink = heads_.sinks ? heads_.sinks[query] : -kInfinity;
      const float d_sink = softmax_backward(weights[r], d_scores[r], sink, path_.reach_of(position) + 1, length);
      if (d_sinks_) d_sinks_[path_.rows[position] * heads_.queries + query] = d_sink;
      for (int64_t i = 0; i < std::ssize(d_cap); ++i) d_scores[r][i] *= d_cap[i];
    }
    for (int64_t i = 0, at = first / kStep * kPanel; i < length; i += kPanel) {
      GradientLine::across({weights.data + i, stride}, rows, kPanel, {s.weights[i / kPanel] + at, kPanel});
      GradientLine::across({d_scores.data + i, stride}, rows, kPanel, {s.d_scores[i / kPanel] + at, kPanel});
    }

    for (int64_t r = 0; r < rows; ++r) GradientLine::along(d_scores[r], length);
    for (int64_t i = 0, depth = ceil_div(seen, kStep); i < depth; i += kBlock) {
      multiply_dense<GradientLine>(
          {{d_scores.data + i, stride}, {s.keys[i], dim_}, std::min(kBlock, depth - i), d_queries, true}, rows, dim_);
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* out = d_qkv_ + offset_of(position_of(first + r), head * group + (first + r) % group);
      for (int64_t d = 0; d < dim; ++d) out[d] += d_queries[r][d] * scale_;
    }
  }

  // In place, turns scores into softmax weights, and their gradients into the scores'. Both are zero past `visible`.
  // Returns the gradient of `sink`.
  static float softmax_backward(float* scores, float* gradients, float sink, int64_t visible, int64_t length) {
    constexpr float kNegligible = -50;  // smaller weights add nothing, and would produce slow subnormals
    const float top = std::max(largest(scores, visible), sink), sink_weight = exp(splat(sink - top))[0];
    std::fill(scores + visible, scores + length, -kInfinity);
    Vec total{}, weighted{};
    for (int64_t i = 0; i < length; i += kLanes) {
      const Vec shifted = load(scores + i) - top, weights = shifted < kNegligible ? Vec{} : exp(shifted);
      store(scores + i, weights);
      total += weights;
      weighted = fma(weights, load(gradients + i), weighted);
    }
    const float inverse = 1 / (sum_lanes(total) + sink_weight), mean = sum_lanes(weighted) * inverse;
    for (int64_t i = 0; i < length; i += kLanes) {
      const Vec weights = load(scores + i) * inverse;
      store(scores + i, weights);
      store(gradients + i, weights * (load(gradients + i) - mean));
    }
    return -sink_weight * inverse * mean;
  }

  void key_value_gradients(int64_t head, int64_t first) const {
    const Buffers s = buffers(head);
    const int64_t count = std::min(kPanel, keys_ - first);
    int64_t earliest = std::clamp(first, path_.first, path_.end);  // earlier queries do not see these keys
    while (earliest > path_.first && path_.reach_of(earliest - 1) >= first) --earliest;
    const int64_t start = (earliest - path_.first) * heads_.group() / kStep, end = row_steps();
    std::vector<float> sums(count * dim_);
    const auto add = [&](Rows<float> left, Rows<float> right, int64_t to_head) {
      for (int64_t r = start; r < end; r += kBlock) {
        multiply_dense<GradientLine>({{left[first / kPanel] + r * kPanel, 1, kPanel}, {right[r], dim_},
                                      std::min(kBlock, end - r), {sums.data(), dim_}, r > start}, count, dim_);
      }
      for (int64_t i = 0; i < count; ++i) {
        float* out = d_qkv_ + offset_of(first + i, to_head);
        for (int64_t d = 0; d < heads_.dim; ++d) out[d] += sums[i * dim_ + d];
      }
    };
    add(s.d_scores, s.queries, heads_.queries + head);
    add(s.weights, s.d_out, value_head(head));
  }

  const float *qkv_, *d_out_;
  float *d_qkv_, *d_sinks_, *scratch_ = nullptr;
  Heads heads_;
  Path path_;
  int64_t dim_, keys_, length_, rows_;  // dim_ is rounded up to whole panels, and length_ is keys_ so rounded
  float scale_;
};

void attention_backward(const float* qkv, const float* d_out, Heads heads, const Path& path, float* d_qkv,
                        float* d_sinks) {
  AttentionBackward(qkv, d_out, heads, path, d_qkv, d_sinks).run();
}

}  // namespace
}  // namespace lt
