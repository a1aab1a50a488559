// Causal flash attention over paged keys and values, with grouped queries.
//
// Positions are cut into fixed spans. Each span gets a softmax of its own, and the spans are merged in order, whether
// one thread ran them all or many shared them. So prefill and decode give the same bits.
#pragma once

#include <atomic>
#include <vector>

#include "panel.h"
#include "threads.h"

namespace lt {
namespace {

// Short enough that one sequence's decode splits evenly over threads; long enough that merging costs nothing.
constexpr int64_t kSpan = 8 * kPanel;
// Query rows that read each page together. Their scores for a span, 24 KiB, stay in L1.
constexpr int64_t kQueryRows = 24;
// Spans become tasks of their own when there are fewer bundles than this for each thread, if their results fit.
constexpr int64_t kBundlesPerThread = 8, kSharedFloats = 4 << 20;

// One KV head's page of a block: a panel of keys, [dim][position], then panels of values, [position][dim].
struct Pages {
  F16Line* lines;
  int64_t kv_heads, padded_dim;

  Panel<F16Line> keys(int64_t block, int64_t head) const { return {lines + (block * kv_heads + head) * 2 * padded_dim}; }
  // The panel that holds dimension `d`.
  Panel<F16Line> values(int64_t block, int64_t head, int64_t d) const {
    return {keys(block, head).lines + padded_dim + d / kPanel * kPanel};
  }
};

// Consecutive tokens of one sequence, with all the query heads that share one KV head.
struct Bundle {
  int64_t first_token, tokens, head;
  int64_t spans;
};

class Attention {
 public:
  Attention(const float* qkv, Heads heads, const PagedCache& cache, float* out)
      : qkv_(qkv),
        heads_(heads),
        cache_(cache),
        out_(out),
        pages_{reinterpret_cast<F16Line*>(cache.pages), heads.kv, round_up(heads.dim, kPanel)},
        partial_(pages_.padded_dim + kLanes) {}

  void write(int64_t token) const {
    const int64_t position = cache_.positions[token], slot = position % kPanel, dim = heads_.dim;
    const int64_t block = table(token)[position / kPanel];
    for (int64_t head = 0; head < heads_.kv; ++head) {
      const float *key = qkv_ + token * heads_.width() + (heads_.queries + head) * dim, *value = key + heads_.kv * dim;
      const auto keys = pages_.keys(block, head);
      for (int64_t d = 0; d < dim; d += kLanes) {
        const Halves halves = narrow(load(key + d, dim - d));
        for (int lane = 0; lane < kLanes; ++lane) keys[d + lane].columns[slot] = halves[lane];
        store(pages_.values(block, head, d)[slot].columns + d % kPanel, narrow(load(value + d, dim - d)));
      }
    }
  }

  std::vector<Bundle> bundles(int64_t tokens) const {
    const int64_t most = std::max<int64_t>(1, kQueryRows / heads_.group());
    std::vector<Bundle> all;
    all.reserve(tokens * heads_.kv);
    for (int64_t head = 0; head < heads_.kv; ++head) {
      for (int64_t first = 0, end; first < tokens; first = end) {
        for (end = first + 1; end < tokens && end - first < most && follows(end);) ++end;
        all.push_back({first, end - first, head, cache_.positions[end - 1] / kSpan + 1});
      }
    }
    return all;
  }

  // A span leaves, for each row, its weighted sum of values, then its largest score and its total weight.
  int64_t span_floats(const Bundle& bundle) const { return bundle.tokens * heads_.group() * partial_; }

  void attend(const Bundle& bundle, int64_t span, float* partials) const {
    const int64_t group = heads_.group(), rows = bundle.tokens * group, dim = heads_.dim;
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), rows * (kSpan + dim)));
    const Rows<float> scores{scratch.data(), kSpan}, queries{scores[rows], dim};
    const Rows<float> result{partials + span * span_floats(bundle), partial_};

    const float scale = 1 / std::sqrt(static_cast<float>(dim));
    for (int64_t t = 0; t < bundle.tokens; ++t) {
      const float* query = qkv_ + (bundle.first_token + t) * heads_.width() + bundle.head * group * dim;
      for (int64_t i = 0; i < group * dim; ++i) queries[t * group][i] = query[i] * scale;
    }

    const auto visible = [&](int64_t row) {
      return std::clamp<int64_t>(cache_.positions[bundle.first_token + row / group] + 1 - span * kSpan, 0, kSpan);
    };
    const int64_t length = visible(rows - 1), count = ceil_div(length, kPanel);
    const int32_t* blocks = table(bundle.first_token) + span * (kSpan / kPanel);
    const auto keys = [&](int64_t page) { return pages_.keys(blocks[page], bundle.head); };
    const auto values = [&](int64_t page, int64_t d) { return pages_.values(blocks[page], bundle.head, d); };

    for (int64_t page = 0; page < count; ++page) {
      const F16Line* next = (page + 1 < count ? keys(page + 1) : values(0, 0)).lines;
      multiply<F16Line>({{queries.data, dim}, keys(page), dim, {}, {scores.data + page * kPanel, kSpan}, next}, rows);
    }
    for (int64_t row = 0; row < rows; ++row)
      soften(scores[row], visible(row), length, result[row] + pages_.padded_dim);
    const int64_t following = span + 1 < bundle.spans ? count : 0;  // the page that this thread is likely to want next
    // The depth stops at the last position written: what lies beyond is stale, and zero times a NaN is not zero.
    for (int64_t page = 0; page < count; ++page) {
      for (int64_t d = 0; d < dim; d += kPanel) {
        const auto next = page + 1 < count ? values(page + 1, d) : Panel<F16Line>{keys(following).lines + d};
        multiply<F16Line>({{scores.data + page * kPanel, kSpan}, values(page, d),
                           std::min(kPanel, length - page * kPanel), {page ? result.data + d : nullptr, partial_},
                           {result.data + d, partial_}, next.lines}, rows);
      }
    }
  }

  void merge(const Bundle& bundle, float* partials) const {
    const int64_t group = heads_.group(), dim = heads_.dim, stats = pages_.padded_dim;
    for (int64_t row = 0; row < bundle.tokens * group; ++row) {
      const int64_t token = bundle.first_token + row / group, count = cache_.positions[token] / kSpan + 1;
      const Rows<float> spans{partials + row * partial_, span_floats(bundle)};
      float top = -kInfinity, total = 0;
      for (int64_t s = 0; s < count; ++s) top = std::max(top, spans[s][stats]);
      for (int64_t s = 0; s < count; ++s) {
        spans[s][stats] = exp(splat(spans[s][stats] - top))[0];
        total += spans[s][stats] * spans[s][stats + 1];
      }
      float* out = out_ + (token * heads_.queries + bundle.head * group + row % group) * dim;
      for (int64_t d = 0; d < dim; d += kLanes) {
        Vec sum{};
        for (int64_t s = 0; s < count; ++s) sum = fma(splat(spans[s][stats]), load(spans[s] + d), sum);
        store(out + d, sum / total, dim - d);
      }
    }
  }

 private:
  const int32_t* table(int64_t token) const { return cache_.tables + cache_.rows[token] * cache_.table_width; }

  bool follows(int64_t token) const {
    return cache_.rows[token] == cache_.rows[token - 1] && cache_.positions[token] == cache_.positions[token - 1] + 1;
  }

  // Turns the visible scores into weights, and the rest up to `length` into zeros.
  static void soften(float* scores, int64_t visible, int64_t length, float* stats) {
    const float top = largest(scores, visible);
    Vec total{};
    for (int64_t i = 0; i < visible; i += kLanes) {
      const Vec weights = exp(load(scores + i, visible - i, -kInfinity) - top);
      store(scores + i, weights);
      total += weights;
    }
    std::fill(scores + visible, scores + length, 0.f);
    stats[0] = top;
    stats[1] = sum_lanes(total);
  }

  const float* qkv_;
  Heads heads_;
  PagedCache cache_;
  float* out_;
  Pages pages_;
  int64_t partial_;
};

// Makes each span a task. Whichever thread finishes a bundle's last span merges it.
inline void attend_by_span(const Attention& attention, const std::vector<Bundle>& bundles, int64_t floats) {
  struct Task {
    size_t bundle;
    int64_t span;
    float* partials;
  };
  thread_local std::vector<float> shared;
  shared.resize(std::max<size_t>(shared.size(), floats));
  std::vector<Task> tasks;
  std::vector<std::atomic<int64_t>> finished(bundles.size());
  float* partials = shared.data();
  for (size_t i = 0; i < bundles.size(); ++i) {
    for (int64_t span = 0; span < bundles[i].spans; ++span) tasks.push_back({i, span, partials});
    partials += bundles[i].spans * attention.span_floats(bundles[i]);
  }
  parallel_for(tasks.size(), [&](int64_t i) {
    const auto& [index, span, results] = tasks[i];
    attention.attend(bundles[index], span, results);
    if (++finished[index] == bundles[index].spans) attention.merge(bundles[index], results);
  });
}

void attention(const float* qkv, int64_t tokens, Heads heads, const PagedCache& cache, float* out) {
  const Attention attention(qkv, heads, cache, out);
  parallel_for(tokens, 8, [&](int64_t token) { attention.write(token); });

  const std::vector<Bundle> bundles = attention.bundles(tokens);
  int64_t floats = 0;
  for (const Bundle& bundle : bundles) floats += bundle.spans * attention.span_floats(bundle);
  if (std::ssize(bundles) < kBundlesPerThread * threads() && floats <= kSharedFloats)
    return attend_by_span(attention, bundles, floats);

  parallel_for(bundles.size(), [&](int64_t i) {
    const Bundle& bundle = bundles[i];
    thread_local std::vector<float> partials;
    partials.resize(std::max<size_t>(partials.size(), bundle.spans * attention.span_floats(bundle)));
    for (int64_t span = 0; span < bundle.spans; ++span) attention.attend(bundle, span, partials.data());
    attention.merge(bundle, partials.data());
  });
}

}  // namespace
}  // namespace lt
