// Flash attention over paged keys and values, with grouped queries.
//
// Positions are cut into fixed spans, like the splits of flash-decoding. Each span has its own softmax, and the spans
// are merged in order, whether one thread or many computed them. So prefill and decode are bit-identical.
#pragma once

#include <atomic>
#include <type_traits>
#include <vector>

#include "dense.h"
#include "float_formats.h"
#include "threads.h"

namespace lt {
namespace {

// Short enough that one sequence's decode splits evenly over threads; long enough that merging costs nothing.
constexpr int64_t kSpan = 8 * kPanel;
// Query rows that read each page together. Their scores for a span, 24 KiB, stay in L1.
constexpr int64_t kQueryRows = 24;
// With fewer query tiles per thread than this, each span becomes a task, if the partial results fit in kSharedFloats.
constexpr int64_t kTilesPerThread = 8, kSharedFloats = 4 << 20;

inline float scale_of(Heads heads) { return heads.scale ? heads.scale : 1 / std::sqrt(static_cast<float>(heads.dim)); }

inline float fp8_scale(const float* vector, int64_t dim) {
  Vec top{}, poison{};  // the FP8 codes cannot hold a NaN, so the scale carries it
  for (int64_t d = 0; d < dim; d += kLanes) {
    top = max(top, abs(load(vector + d, dim - d)));
    poison += load(vector + d, dim - d) * 0;
  }
  return std::max(max_lanes(top), 1e-30f) / kFp8Max + sum_lanes(poison);
}

// One KV head's page of a block: a panel of keys, [dim][position], then panels of values, [position][dim].
// In latent attention a page has only the keys.
template <class Line>
struct Pages {
  // In fp8 each key and each value has a scale, so that none saturates or vanishes.
  static constexpr bool kScaled = std::is_same_v<Line, Fp8Line>;

  Line* lines;
  int64_t block_lines, padded_dim, side;  // `side` is the lines in a page's keys, and in its values
  int64_t sides;

  Panel<Line> keys(int64_t block, int64_t head) const { return {lines + block * block_lines + head * sides * side}; }
  // The panel that holds dimension `d`. In latent attention it is the keys' panel of those dimensions.
  Panel<Line> values(int64_t block, int64_t head, int64_t d = 0) const {
    return {keys(block, head).lines + (sides - 1) * side + d / kPanel * kPanel};
  }
  float* scales(Panel<Line> first) const { return reinterpret_cast<float*>(first.lines + padded_dim); }

  // Returns what `vector` must be divided by before it is rounded.
  float record_scale(Panel<Line> first, int64_t slot, const float* vector, int64_t dim) const {
    if constexpr (!kScaled) return 1;
    const float scale = fp8_scale(vector, dim);
    scales(first)[slot] = scale * kFp8Rescale;
    return scale;
  }

  void apply_scales(Panel<Line> first, float* scores, int64_t count) const {
    for (int64_t i = 0; kScaled && i < count; i += kLanes)
      store(scores + i, load(scores + i) * load(scales(first) + i), count - i);
  }
};

// Consecutive tokens of one sequence, with all the query heads that share one KV head.
struct QueryTile {
  int64_t first_token, tokens, head;
  int64_t first_span, spans;  // earlier spans are outside the sliding window
};

template <class Line>
class Attention {
 public:
  Attention(const float* qkv, Heads heads, const PagedCache& cache, float* out)
      : qkv_(qkv),
        heads_(heads),
        cache_(cache),
        out_(out),
        pages_{static_cast<Line*>(cache.pages), cache.block_lines, round_up(heads.dim, kPanel), cache.lines(heads.dim),
               heads.sides()},
        partial_(pages_.padded_dim + kLanes) {}

  void write(int64_t token) const {
    const int64_t position = cache_.positions[token], slot = position % kPanel, dim = heads_.dim;
    const int64_t block = table(token)[position / kPanel];
    for (int64_t head = 0; head < heads_.kv; ++head) {
      const float *key = qkv_ + token * heads_.width() + (heads_.queries + head) * dim;
      const auto keys = pages_.keys(block, head);
      const float key_scale = pages_.record_scale(keys, slot, key, dim);
      for (int64_t d = 0; d < dim; d += kLanes) {
        const auto codes = Line::encode(load(key + d, dim - d) / key_scale);
        for (int lane = 0; lane < kLanes; ++lane) keys[d + lane][slot] = codes[lane];
      }
      if (heads_.latent) continue;
      const float* value = key + heads_.kv * dim;
      const float value_scale = pages_.record_scale(pages_.values(block, head), slot, value, dim);
      for (int64_t d = 0; d < dim; d += kLanes) {
        Line& line = pages_.values(block, head, d)[slot];
        const auto value_codes = Line::encode(load(value + d, dim - d) / value_scale);
        for (int lane = 0; lane < kLanes; ++lane) line[d % kPanel + lane] = value_codes[lane];
      }
    }
  }

  std::vector<QueryTile> q_tiles(int64_t tokens) const {
    const int64_t most = std::max<int64_t>(1, kQueryRows / heads_.group());
    std::vector<QueryTile> all;
    all.reserve(tokens * heads_.kv);
    for (int64_t head = 0; head < heads_.kv; ++head) {
      for (int64_t first = 0, end; first < tokens; first = end) {
        for (end = first + 1; end < tokens && end - first < most && follows(end);) ++end;
        const int64_t skipped = first_visible(first) / kSpan;
        all.push_back({first, end - first, head, skipped, cache_.reach[end - 1] / kSpan + 1 - skipped});
      }
    }
    return all;
  }

  // A span's result for each row is its weighted sum of values, then its max score and its sum of weights.
  int64_t span_floats(const QueryTile& q_tile) const { return q_tile.tokens * heads_.group() * partial_; }

  void attend(const QueryTile& q_tile, int64_t nth, float* partials) const {
    const int64_t span = q_tile.first_span + nth;
    const int64_t group = heads_.group(), rows = q_tile.tokens * group, dim = heads_.dim;
    thread_local Scratch<> scratch;
    const Rows<float> scores{scratch.reserve(rows * (kSpan + dim)), kSpan}, queries{scores[rows], dim};
    const Rows<float> result{partials + nth * span_floats(q_tile), partial_};

    const float scale = scale_of(heads_);
    for (int64_t t = 0; t < q_tile.tokens; ++t) {
      const float* query = qkv_ + (q_tile.first_token + t) * heads_.width() + q_tile.head * group * dim;
      for (int64_t i = 0; i < group * dim; ++i) queries[t * group][i] = query[i] * scale;
    }

    const auto visible = [&](int64_t row) {
      return std::clamp<int64_t>(cache_.reach[q_tile.first_token + row / group] + 1 - span * kSpan, 0, kSpan);
    };
    const int64_t length = visible(rows - 1), count = ceil_div(length, kPanel);
    const int32_t* blocks = table(q_tile.first_token) + span * (kSpan / kPanel);
    const auto keys = [&](int64_t page) { return pages_.keys(blocks[page], q_tile.head); };
    const auto values = [&](int64_t page, int64_t d) { return pages_.values(blocks[page], q_tile.head, d); };

    // Pages that have left the window may hold another sequence's values by now. Their weights would all be zero.
    const int64_t first = std::max<int64_t>(0, first_visible(q_tile.first_token) - span * kSpan) / kPanel;
    for (int64_t page = first; page < count; ++page) {
      const Line* next = (page + 1 < count ? keys(page + 1) : values(first, 0)).lines;
      multiply<Line>({{queries.data, dim}, keys(page), dim, {}, {scores.data + page * kPanel, kSpan}, next}, rows);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t seen = visible(row);
      for (int64_t i = first * kPanel; i < seen; i += kPanel)
        pages_.apply_scales(keys(i / kPanel), scores[row] + i, std::min(kPanel, seen - i));
      for (int64_t i = first * kPanel; heads_.softcap && i < seen; i += kLanes)
        store(scores[row] + i, heads_.softcap * tanh(load(scores[row] + i) / heads_.softcap));
      const int64_t hidden = first_visible(q_tile.first_token + row / group) - span * kSpan;
      std::fill_n(scores[row], std::clamp<int64_t>(hidden, 0, seen), -kInfinity);
      span_softmax(scores[row], seen, length, result[row] + pages_.padded_dim);
      for (int64_t i = first * kPanel; i < seen; i += kPanel)
        pages_.apply_scales(values(i / kPanel, 0), scores[row] + i, std::min(kPanel, seen - i));
    }
    const int64_t following = nth + 1 < q_tile.spans ? count : first;  // the page that this thread likely wants next
    // The reduction stops at the last position written: later ones are stale, and zero times NaN is not zero.
    for (int64_t page = first; page < count; ++page) {
      const float* weights = scores.data + page * kPanel;
      const int64_t depth = std::min(kPanel, length - page * kPanel);
      for (int64_t d = 0; d < dim; d += kPanel) {
        const Rows<float> sums{result.data + d, partial_};
        if (heads_.latent) {  // all the query heads share the cost of transposing the keys
          alignas(64) float square[kPanel * kPanel], transposed[kPanel * kPanel];
          decode_lines(keys(page), d, kPanel, square);
          transpose_panel({square, kPanel}, {transposed, kPanel});
          multiply_dense({{weights, kSpan}, {transposed, kPanel}, depth, sums, page > first}, rows, kPanel);
          continue;
        }
        const auto next = page + 1 < count ? values(page + 1, d) : Panel<Line>{keys(following).lines + d};
        const Rows<const float> start{page > first ? sums.data : nullptr, partial_};
        multiply<Line>({{weights, kSpan}, values(page, d), depth, start, sums, next.lines}, rows);
      }
    }
  }

  void merge(const QueryTile& q_tile, float* partials) const {
    const int64_t group = heads_.group(), dim = heads_.dim, stats = pages_.padded_dim;
    for (int64_t row = 0; row < q_tile.tokens * group; ++row) {
      const int64_t token = q_tile.first_token + row / group, first = first_visible(token) / kSpan;
      const int64_t count = cache_.reach[token] / kSpan + 1 - first;
      const auto spans = Rows<float>{partials + row * partial_, span_floats(q_tile)}.from(first - q_tile.first_span);
      const int64_t head = q_tile.head * group + row % group;
      float top = heads_.sinks ? heads_.sinks[head] : -kInfinity;
      for (int64_t s = 0; s < count; ++s) top = std::max(top, spans[s][stats]);
      float total = heads_.sinks ? exp(splat(heads_.sinks[head] - top))[0] : 0;
      for (int64_t s = 0; s < count; ++s) {
        spans[s][stats] = exp(splat(spans[s][stats] - top))[0];
        total += spans[s][stats] * spans[s][stats + 1];
      }
      float* out = out_ + (token * heads_.queries + head) * dim;
      for (int64_t d = 0; d < dim; d += kLanes) {
        Vec sum{};
        for (int64_t s = 0; s < count; ++s) sum = fma(splat(spans[s][stats]), load(spans[s] + d), sum);
        store(out + d, sum / total, dim - d);
      }
    }
  }

 private:
  const int32_t* table(int64_t token) const { return cache_.tables + cache_.rows[token] * cache_.table_width; }

  int64_t first_visible(int64_t token) const { return heads_.first_visible(cache_.positions[token]); }

  bool follows(int64_t token) const {
    return cache_.rows[token] == cache_.rows[token - 1] && cache_.positions[token] == cache_.positions[token - 1] + 1;
  }

  // Turns the visible scores into weights, and the rest up to `length` into zeros.
  static void span_softmax(float* scores, int64_t visible, int64_t length, float* stats) {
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
  Pages<Line> pages_;
  int64_t partial_;
};

// Runs each span as a task. The thread that finishes a query tile's last span merges them all.
template <class Line>
void attend_by_span(const Attention<Line>& attention, const std::vector<QueryTile>& q_tiles, int64_t floats) {
  struct Task {
    size_t q_tile;
    int64_t span;
    float* partials;
  };
  thread_local Scratch<> shared;
  std::vector<Task> tasks;
  std::vector<std::atomic<int64_t>> finished(q_tiles.size());
  float* partials = shared.reserve(floats);
  for (size_t i = 0; i < q_tiles.size(); ++i) {
    for (int64_t span = 0; span < q_tiles[i].spans; ++span) tasks.push_back({i, span, partials});
    partials += q_tiles[i].spans * attention.span_floats(q_tiles[i]);
  }
  parallel_for(tasks.size(), [&](int64_t i) {
    const auto& [index, span, results] = tasks[i];
    attention.attend(q_tiles[index], span, results);
    if (++finished[index] == q_tiles[index].spans) attention.merge(q_tiles[index], results);
  });
}

template <class Line>
void attend_all(const Attention<Line>& attention, int64_t tokens, bool only_write) {
  parallel_for(tokens, 8, [&](int64_t token) { attention.write(token); });
  if (only_write) return;

  const std::vector<QueryTile> q_tiles = attention.q_tiles(tokens);
  int64_t floats = 0;
  for (const QueryTile& q_tile : q_tiles) floats += q_tile.spans * attention.span_floats(q_tile);
  if (std::ssize(q_tiles) < kTilesPerThread * threads() && floats <= kSharedFloats)
    return attend_by_span(attention, q_tiles, floats);

  parallel_for(q_tiles.size(), [&](int64_t i) {
    const QueryTile& q_tile = q_tiles[i];
    thread_local Scratch<> scratch;
    float* const partials = scratch.reserve(q_tile.spans * attention.span_floats(q_tile));
    for (int64_t span = 0; span < q_tile.spans; ++span) attention.attend(q_tile, span, partials);
    attention.merge(q_tile, partials);
  });
}

void attention(const float* qkv, int64_t tokens, Heads heads, const PagedCache& cache, float* out) {
  if (cache.fp8) return attend_all(Attention<Fp8Line>(qkv, heads, cache, out), tokens, !out);
  attend_all(Attention<F16Line>(qkv, heads, cache, out), tokens, !out);
}

}  // namespace
}  // namespace lt
