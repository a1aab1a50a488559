// The backward pass of `expert_linear`: gathers each expert's rows and runs the backward pass of `linear` on them.
#pragma once

#include "experts.h"
#include "linear_backward.h"

namespace lt {
namespace {

// With enough chosen experts, each is one task. Otherwise all threads work on each expert in turn.
template <class Body>
void for_each_expert(const Groups& groups, Stack stack, const Body& body) {
  std::vector<int64_t> chosen;
  for (int64_t e = 0; e < stack.count; ++e)
    if (!groups[e].empty()) chosen.push_back(e);
  const auto one = [&](int64_t i) { body(chosen[i], groups[chosen[i]]); };
  if (std::ssize(chosen) >= 4 * threads()) return parallel_for(chosen.size(), one);
  for (size_t i = 0; i < chosen.size(); ++i) one(i);
}

void expert_linear_backward(const float* d_out, Routes routes, Stack stack, float* d_x) {
  const int64_t inputs = stack.matrix.inputs, outputs = stack.matrix.outputs;
  const Groups groups(routes, stack);
  for (const int64_t pair : groups.remote()) std::fill_n(d_x + pair * inputs, inputs, 0.f);
  for_each_expert(groups, stack, [&](int64_t e, std::span<const int32_t> pairs) {
    thread_local Scratch<> space, result_space;
    float* const result = result_space.reserve(pairs.size() * inputs);
    const float* rows = gather(space, pairs, outputs, [&](int64_t pair) { return d_out + pair * outputs; });
    linear_backward(rows, pairs.size(), stack[e], result);
    for (size_t i = 0; i < pairs.size(); ++i) std::copy_n(&result[i * inputs], inputs, d_x + pairs[i] * inputs);
  });
}

void expert_lora_backward(const float* d_out, Routes routes, Stack stack, const Adapters& adapter, float* d_factors,
                          float* d_x) {
  const int64_t inputs = stack.matrix.inputs, outputs = stack.matrix.outputs;
  for_each_expert(Groups(routes, stack), stack, [&](int64_t e, std::span<const int32_t> pairs) {
    thread_local Scratch<> x_space, d_out_space, result_space;
    float* const result = d_x ? result_space.reserve(pairs.size() * inputs) : nullptr;
    if (result) std::fill_n(result, pairs.size() * inputs, 0.f);
    const LoraEntry entry = entry_of(adapter.entries[0], e, stack.matrix);
    Adapters own = adapter;
    own.x = gather(x_space, pairs, inputs, [&](int64_t pair) { return adapter.x + routes.input_row(pair) * inputs; });
    own.entries = &entry;
    const float* rows = gather(d_out_space, pairs, outputs, [&](int64_t pair) { return d_out + pair * outputs; });
    lora_backward(rows, pairs.size(), inputs, outputs, own, d_factors, result);
    for (size_t i = 0; d_x && i < pairs.size(); ++i)
      for (int64_t k = 0; k < inputs; ++k) d_x[pairs[i] * inputs + k] += result[i * inputs + k];
  });
}

}  // namespace
}  // namespace lt
