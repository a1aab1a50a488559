// LoRA's part of a linear layer, for any mix of adapters in one batch: x A^T for each token, then times B^T.
#pragma once

#include <vector>

#include "dense.h"
#include "threads.h"

namespace lt {
namespace {

constexpr int64_t kShrinkTokens = 16;  // in a task

// out[t][r] = scale * (x[t] . factor[r]). A lane sums its own inputs in order, so tiles do not change the bits.
template <int Tokens>
void shrink_tile(Rows<const float> x, Rows<const float> factor, int64_t rank, int64_t depth, float scale,
                 Rows<float> out) {
  constexpr int kRanks = 4;
  for (int64_t first = 0; first < rank; first += kRanks) {
    const float* rows[kRanks];
    LT_UNROLL for (int r = 0; r < kRanks; ++r) rows[r] = factor[std::min(first + r, rank - 1)];
    Vec sums[Tokens][kRanks] = {};
    const auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      LT_UNROLL for (int r = 0; r < kRanks; ++r) {
        const Vec weights = load(rows[r] + k, count);
        LT_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = fma(load(x[t] + k, count), weights, sums[t][r]);
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) add(k, kLanes);
    if (k < depth) add(k, depth - k);
    LT_UNROLL for (int r = 0; r < kRanks; ++r) {
      LT_UNROLL for (int t = 0; t < Tokens; ++t) out[t][std::min(first + r, rank - 1)] = scale * sum_lanes(sums[t][r]);
    }
  }
}

inline void shrink(Rows<const float> x, int64_t tokens, Rows<const float> factor, int64_t rank, int64_t depth,
                   float scale, Rows<float> out) {
  constexpr int kTall = kRegisters / 8;  // its sums take half of the registers
  int64_t t = 0;
  for (; t + kTall <= tokens; t += kTall) shrink_tile<kTall>(x.from(t), factor, rank, depth, scale, out.from(t));
  for (; t < tokens; ++t) shrink_tile<1>(x.from(t), factor, rank, depth, scale, out.from(t));
}

// The low-rank terms of one call of `linear`.
class LowRank {
 public:
  LowRank(const Adapters& adapters, int64_t tokens, int64_t inputs) {
    int64_t floats = 0;
    for (int64_t first = 0, end; adapters.slots && first < tokens; first = end) {
      const int64_t slot = adapters.slots[first];
      for (end = first + 1; end < tokens && adapters.slots[end] == slot;) ++end;
      for (int64_t part = 0; slot >= 0 && part < adapters.parts; ++part) {
        const LoraEntry& entry = adapters.entries[slot * adapters.projections + part];
        if (entry.rank == 0) continue;
        const float* a = adapters.factors + slot * adapters.slot_floats + entry.offset;
        terms_.push_back({entry, a, a + entry.rank * inputs, first, end - first, floats});
        floats += (end - first) * entry.rank;
      }
    }
    if (terms_.empty()) return;
    // Requests that share an adapter become neighbours, so that one thread reads it once.
    std::sort(terms_.begin(), terms_.end(), [](const Term& a, const Term& b) { return a.a < b.a; });
    shrunk_.resize(floats);
    std::vector<std::pair<const Term*, int64_t>> tasks;
    for (const Term& term : terms_)
      for (int64_t t = 0; t < term.tokens; t += kShrinkTokens) tasks.emplace_back(&term, t);
    parallel_for(tasks.size(), [&](int64_t i) {
      const auto [term, t] = tasks[i];
      const int64_t rank = term->entry.rank;
      shrink({adapters.x + (term->first + t) * inputs, inputs}, std::min(kShrinkTokens, term->tokens - t),
             {term->a, inputs}, rank, inputs, term->entry.scale, {&shrunk_[term->shrunk + t * rank], rank});
    });
  }

  bool empty() const { return terms_.empty(); }

  // Each adapter's B is a few short pieces far apart. They arrive while the base's panel is multiplied.
  void prefetch(int64_t panel) const {
    for_each_piece(panel, [](const Term& term, const float* b, int64_t, int64_t) {
      for (int64_t r = 0; r < term.entry.rank; ++r) {
        __builtin_prefetch(b + r * term.entry.outputs, 0, 2);
        __builtin_prefetch(b + r * term.entry.outputs + kHalf, 0, 2);
      }
    });
  }

  // Adds to `sums`, [tokens][kPanel].
  void expand(int64_t panel, float* sums) const {
    for_each_piece(panel, [&](const Term& term, const float* b, int64_t column, int64_t columns) {
      const int64_t rank = term.entry.rank;
      multiply_dense({{&shrunk_[term.shrunk], rank}, {b, term.entry.outputs}, rank,
                      {sums + term.first * kPanel + column, kPanel}, true}, term.tokens, columns);
    });
  }

 private:
  // One projection's factors, for consecutive tokens that share them.
  struct Term {
    LoraEntry entry;
    const float *a, *b;
    int64_t first, tokens, shrunk;
  };

  // A panel may straddle two projections.
  template <class Call>
  void for_each_piece(int64_t panel, const Call& call) const {
    for (const Term& term : terms_) {
      const int64_t first = std::max<int64_t>(panel * kPanel, term.entry.column);
      const int64_t end = std::min<int64_t>((panel + 1) * kPanel, term.entry.column + term.entry.outputs);
      if (first < end) call(term, term.b + first - term.entry.column, first - panel * kPanel, end - first);
    }
  }

  std::vector<Term> terms_;
  std::vector<float> shrunk_;
};

void lora_backward(const float* d_out, int64_t tokens, int64_t inputs, int64_t outputs, const Adapters& adapter,
                   float* d_factors, float* d_x) {
  constexpr int64_t kColumns = 4 * kPanel;  // of a factor's gradient, in a task
  struct Part {
    LoraEntry entry;
    std::vector<float> shrunk, d_shrunk;  // [tokens][rank], each times the scale
  };
  struct Task {
    Dense product;
    int64_t rank, columns;
  };
  std::vector<Part> parts;
  for (const LoraEntry* entry = adapter.entries; entry < adapter.entries + adapter.parts; ++entry) {
    const std::vector<float> space(tokens * entry->rank);
    if (entry->rank) parts.push_back({*entry, space, space});
  }

  parallel_for(ceil_div(tokens, kShrinkTokens), [&](int64_t i) {
    const int64_t t = i * kShrinkTokens, count = std::min(kShrinkTokens, tokens - t);
    for (auto& [entry, shrunk, d_shrunk] : parts) {
      const int64_t rank = entry.rank;
      const Rows<const float> a{adapter.factors + entry.offset, inputs}, b{a[rank], entry.outputs};
      shrink({adapter.x + t * inputs, inputs}, count, a, rank, inputs, entry.scale, {&shrunk[t * rank], rank});
      shrink({d_out + t * outputs + entry.column, outputs}, count, b, rank, entry.outputs, entry.scale,
             {&d_shrunk[t * rank], rank});
      if (d_x) multiply_dense({{&d_shrunk[t * rank], rank}, a, rank, {d_x + t * inputs, inputs}, true}, count, inputs);
    }
  });

  std::vector<Task> tasks;
  const auto add = [&](const float* left, int64_t rank, Rows<const float> right, int64_t width, float* out) {
    for (int64_t i = 0; i < width; i += kColumns) {
      const Dense product{{left, 1, rank}, {right.data + i, right.stride}, tokens, {out + i, width}, true};
      tasks.push_back({product, rank, std::min(kColumns, width - i)});
    }
  };
  for (const auto& [entry, shrunk, d_shrunk] : parts) {
    float* const d_a = d_factors + entry.offset;
    add(d_shrunk.data(), entry.rank, {adapter.x, inputs}, inputs, d_a);
    add(shrunk.data(), entry.rank, {d_out + entry.column, outputs}, entry.outputs, d_a + entry.rank * inputs);
  }
  parallel_for(tasks.size(), [&](int64_t i) { multiply_dense(tasks[i].product, tasks[i].rank, tasks[i].columns); });
}

}  // namespace
}  // namespace lt
