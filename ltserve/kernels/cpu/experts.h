// A dropless mixture of experts. Token-expert pairs are sorted by expert, which makes the layer one grouped matmul:
// each chosen expert is multiplied by its own rows with the loops of `linear`, and no other expert is read.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "linear.h"
#include "rowwise.h"

namespace lt {
namespace {

// Picks each token's top k experts, best first, with ties to the lower index. A non-finite logit makes the weights NaN.
void route(const float* logits, int64_t tokens, int64_t experts, int64_t k, bool normalize, float* weights,
           int32_t* chosen) {
  parallel_for(tokens, 4 * kRowGrain, [&](int64_t t) {
    const float* row = logits + t * experts;
    int32_t* best = chosen + t * k;
    float poison = 0;
    for (int64_t e = 0; e < experts; ++e) {
      int64_t pos = std::min(e, k);
      for (; pos > 0 && row[e] > row[best[pos - 1]]; --pos)
        if (pos < k) best[pos] = best[pos - 1];
      if (pos < k) best[pos] = e;
      poison += row[e] * 0;
    }
    const auto weight = [top = row[best[0]]](float logit) { return exp(splat(logit - top))[0]; };
    float total = poison;
    for (int64_t i = 0; i < (normalize ? k : experts); ++i) total += weight(row[normalize ? best[i] : i]);
    for (int64_t j = 0; j < k; ++j) weights[t * k + j] = weight(row[best[j]]) / total;
  });
}

// The pairs sorted by expert: a group for each expert in the stack, then one for all experts on other ranks.
class Groups {
 public:
  Groups(Routes routes, Stack stack) : ends_(stack.count + 1), pairs_(routes.pairs()) {
    const auto group = [&](int64_t pair) { return std::min<uint64_t>(routes.chosen[pair] - stack.first, stack.count); };
    for (int64_t pair = 0; pair < routes.pairs(); ++pair) ++ends_[group(pair)];
    std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
    for (int64_t pair = 0; pair < routes.pairs(); ++pair) pairs_[ends_[group(pair)]++] = pair;
  }

  std::span<const int32_t> operator[](int64_t i) const {
    return {pairs_.data() + (i ? ends_[i - 1] : 0), pairs_.data() + ends_[i]};
  }
  std::span<const int32_t> local() const { return {pairs_.data(), remote().data()}; }
  std::span<const int32_t> remote() const { return (*this)[ends_.size() - 1]; }

 private:
  std::vector<int32_t> ends_, pairs_;
};

// Copies the pairs' rows into one contiguous matrix, which is valid until this thread gathers into `space` again.
template <class RowOf>
const float* gather(Scratch<>& space, std::span<const int32_t> pairs, int64_t width, const RowOf& row_of) {
  if (pairs.size() == 1) return row_of(pairs[0]);
  float* const rows = space.reserve(pairs.size() * width);
  for (size_t i = 0; i < pairs.size(); ++i) std::copy_n(row_of(pairs[i]), width, rows + i * width);
  return rows;
}

// The LoRA entry of one expert. The experts' factors are stored consecutively.
inline LoraEntry entry_of(LoraEntry entry, int64_t expert, Matrix shape) {
  entry.offset += expert * entry.rank * (shape.inputs + shape.outputs);
  return entry;
}

// One task: a range of one expert's panels.
struct PanelRange {
  int64_t expert, first, end;
};

// Tasks are small enough that the threads finish together, and large enough to amortize preparing their activations.
inline std::vector<PanelRange> split_tasks(const Groups& groups, Stack stack) {
  constexpr int64_t kTasksPerThread = 16, kReadCost = 4;  // reading a panel costs about as much as multiplying 4 rows
  const int64_t panels = stack.matrix.panels();
  const auto cost = [&](int64_t e) { return groups[e].empty() ? 0 : std::ssize(groups[e]) + kReadCost; };
  int64_t total = 0;
  for (int64_t e = 0; e < stack.count; ++e) total += cost(e);
  std::vector<PanelRange> all;
  for (int64_t e = 0; e < stack.count; ++e) {
    if (!cost(e)) continue;
    const bool few = std::ssize(groups[e]) <= kReadCost;
    const int64_t wanted = cost(e) * kTasksPerThread * (few ? 4 : 1) * threads() / total;
    const int64_t count = std::clamp<int64_t>(wanted, 1, ceil_div(panels, few ? 2 : 4));
    for (int64_t i = 0; i < count; ++i) all.push_back({e, panels * i / count, panels * (i + 1) / count});
  }
  return all;
}

void expert_linear(const float* x, Routes routes, Stack stack, const Adapters& adapters, float* out) {
  const int64_t inputs = stack.matrix.inputs, outputs = stack.matrix.outputs;
  const auto input = [&](int64_t pair) { return x + routes.input_row(pair) * inputs; };
  const Groups groups(routes, stack);
  for (const int64_t pair : groups.remote()) std::fill_n(out + pair * outputs, outputs, 0.f);

  const std::vector<PanelRange> tasks = split_tasks(groups, stack);
  with_format(stack.matrix.format, [&]<class F>(F) {
    parallel_for(tasks.size(), [&](int64_t i) {
      thread_local Scratch<> space;
      const auto pairs = groups[tasks[i].expert];
      const auto activations = F::prepare(gather(space, pairs, inputs, input), pairs.size(), inputs);
      for (int64_t panel = tasks[i].first; panel < tasks[i].end; ++panel) {
        multiply_panel<F>(stack[tasks[i].expert], panel, activations, pairs.size(), nullptr, {},
                          [=](int64_t t) { return out + pairs[t] * outputs; });
      }
    });
  });

  if (!adapters.slots) return;
  parallel_for(groups.local().size(), 2, [&](int64_t i) {  // in this order, an expert's factors stay in cache
    const int64_t pair = groups.local()[i], slot = adapters.slots[pair / routes.k];
    if (slot < 0) return;
    const LoraEntry entry =
        entry_of(adapters.entries[slot * adapters.projections], routes.chosen[pair] - stack.first, stack.matrix);
    if (!entry.rank) return;
    const float* a = adapters.factors + slot * adapters.slot_floats + entry.offset;
    add_low_rank({input(pair), inputs}, 1, entry, a, {out + pair * outputs, outputs});
  });
}

void combine(const float* rows, const float* weights, int64_t tokens, int64_t k, int64_t width, float* out) {
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum{};
      for (int64_t pair = t * k; pair < (t + 1) * k; ++pair)
        sum = fma(splat(weights[pair]), load(rows + pair * width + i, width - i), sum);
      store(out + t * width + i, sum, width - i);
    }
  });
}

}  // namespace
}  // namespace lt
