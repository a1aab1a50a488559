// Multi-LoRA for a linear layer, as in Punica: shrink computes x A^T for each token, which is then multiplied by B^T.
#pragma once

#include <span>
#include <vector>

#include "dense.h"
#include "threads.h"

namespace lt {
namespace {

constexpr int64_t kShrinkTokens = 16;  // tokens in one task

// out[t][r] = scale * (x[t] . factor[r]). A SIMD lane sums its own inputs in order, so tiling changes no bit.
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

// Adds the LoRA term to `out`, for tokens that share the factors at `a`.
inline void add_low_rank(Rows<const float> x, int64_t tokens, LoraEntry entry, const float* a, Rows<float> out) {
  const int64_t rank = entry.rank, inputs = x.stride;
  thread_local Scratch<> scratch;
  float* const shrunk = scratch.reserve(tokens * rank);
  shrink(x, tokens, {a, inputs}, rank, inputs, entry.scale, {shrunk, rank});
  const Rows<const float> b{a + rank * inputs, entry.outputs};
  multiply_dense({{shrunk, rank}, b, rank, {out.data + entry.column, out.stride}, true}, tokens, entry.outputs);
}

// The LoRA terms of one call of `linear`. With many adapters in a batch, their factors rival the base weight in size,
// so they are prefetched during the base matmul, and their terms are added after it.
class LowRank {
 public:
  LowRank(const Adapters& adapters, int64_t tokens, int64_t inputs) : x_{adapters.x, inputs} {
    for (int64_t first = 0, end; adapters.slots && first < tokens; first = end) {
      const int64_t slot = adapters.slots[first], most = std::min(tokens, first + kShrinkTokens);
      for (end = first + 1; end < most && adapters.slots[end] == slot;) ++end;
      for (int64_t part = 0; slot >= 0 && part < adapters.parts; ++part) {
        const LoraEntry& entry = adapters.entries[slot * adapters.projections + part];
        const float* a = adapters.factors + slot * adapters.slot_floats + entry.offset;
        if (entry.rank) terms_.push_back({entry, a, first, end - first});
      }
    }
    // Requests that share an adapter become neighbours, so that one thread reads it once.
    std::stable_sort(terms_.begin(), terms_.end(), [](const Term& a, const Term& b) { return a.a < b.a; });
    for (const Term& term : terms_) {
      if (!factors_.empty() && factors_.back().data() == term.a) continue;
      factors_.emplace_back(term.a, term.entry.rank * (inputs + term.entry.outputs));
    }
  }

  // The part of the factors to prefetch during `panel`. With fewer panels than factors, some are not prefetched.
  ExtraFetch prefetch_for(int64_t panel, int64_t panels) const {
    if (factors_.empty()) return {};
    const int64_t count = factors_.size(), i = panel * count / panels;
    const int64_t first = ceil_div(i * panels, count), sharing = ceil_div((i + 1) * panels, count) - first;
    const int64_t bytes = factors_[i].size_bytes() / sharing;
    return {reinterpret_cast<const char*>(factors_[i].data()) + (panel - first) * bytes, bytes};
  }

  void add_to(Rows<float> out) const {
    parallel_for(terms_.size(), [&](int64_t i) {
      const auto& [entry, a, first, tokens] = terms_[i];
      add_low_rank(x_.from(first), tokens, entry, a, out.from(first));
    });
  }

 private:
  // One projection's factors, for consecutive tokens that share them.
  struct Term {
    LoraEntry entry;
    const float* a;
    int64_t first, tokens;
  };

  Rows<const float> x_;
  std::vector<Term> terms_;
  std::vector<std::span<const float>> factors_;  // each distinct A and B, once
};

void lora_backward(const float* d_out, int64_t tokens, int64_t inputs, int64_t outputs, const Adapters& adapter,
                   float* d_factors, float* d_x) {
  constexpr int64_t kColumns = 4 * kPanel;  // columns of a factor's gradient in one task
  struct Part {
    LoraEntry entry;
    std::vector<float> shrunk, d_shrunk;  // [tokens][rank], each times the scale
  };
  struct Task {
    Dense matmul;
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
      const Dense matmul{{left, 1, rank}, {right.data + i, right.stride}, tokens, {out + i, width}, true};
      tasks.push_back({matmul, rank, std::min(kColumns, width - i)});
    }
  };
  for (const auto& [entry, shrunk, d_shrunk] : parts) {
    float* const d_a = d_factors + entry.offset;
    add(d_shrunk.data(), entry.rank, {adapter.x, inputs}, inputs, d_a);
    add(shrunk.data(), entry.rank, {d_out + entry.column, outputs}, entry.outputs, d_a + entry.rank * inputs);
  }
  parallel_for(tasks.size(), [&](int64_t i) { multiply_dense(tasks[i].matmul, tasks[i].rank, tasks[i].columns); });
}

}  // namespace
}  // namespace lt
