// The experts' kernels as PyTorch operators.
#pragma once

#include <torch/library.h>

#include <map>

#include "arguments.h"

namespace lt {
namespace {

// For each layer, how many served tokens were routed to each expert. Only the compute thread accesses it.
std::map<int64_t, std::vector<int64_t>> expert_load;
bool counts_experts = true;  // false while a draft model runs

Routes routes_of(const Tensor& chosen, const Tensor& x, int64_t inputs) {
  const Routes routes{checked<int32_t>("chosen", chosen, {kAny, kAny}), chosen.size(0), chosen.size(1),
                      x.size(-1) == inputs};
  TORCH_CHECK(routes.k > 0, "a token needs at least one expert");
  checked<float>("x", x, {routes.tokens, routes.shared ? inputs : routes.k * inputs});
  return routes;
}

Stack stack_of(const Tensor& packed, int64_t format, int64_t outputs, int64_t inputs, int64_t first, int64_t count) {
  check_index("format", format, std::ssize(kGeometries));
  const Matrix one{checked<uint8_t>("the experts", packed, {kAny}), static_cast<Format>(format), outputs, inputs};
  TORCH_CHECK(count > 0 && packed.size(0) % count == 0 && packed.size(0) / count >= one.bytes(), packed.size(0),
              " bytes are not ", count, " experts of ", one.bytes());
  return {one, first, count, packed.size(0) / count};
}

void check_expert_slot(const Adapters& adapters, int64_t slot, int64_t room, Stack stack) {
  const LoraEntry& entry = adapters.entries[slot * adapters.projections];
  const int64_t each = entry.rank * (stack.matrix.inputs + stack.matrix.outputs);
  TORCH_CHECK(entry.rank == 0 || (entry.offset >= 0 && entry.rank > 0 && entry.column == 0 &&
                                  entry.outputs == stack.matrix.outputs &&
                                  entry.offset + stack.count * each <= room),
              "the factors in slot ", slot, " do not fit their experts");
}

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t k, int64_t normalize, const MaybeTensor& bias,
                                 int64_t groups, int64_t top_groups, double scale, int64_t layer) {
  const float* rows = checked<float>("logits", logits, {kAny, kAny});
  const int64_t tokens = logits.size(0), experts = logits.size(1);
  TORCH_CHECK(0 < k && k <= experts, "a token cannot choose ", k, " of ", experts, " experts");
  TORCH_CHECK(groups == 1 ? top_groups == 1
                          : bias && 0 < top_groups && top_groups <= groups && experts % groups == 0 &&
                                experts >= 2 * groups && k <= experts / groups * top_groups,
              "a token cannot choose ", k, " of ", experts, " experts from ", top_groups, " of ", groups, " groups");
  const Routing routing{k, normalize != 0, or_null("bias", bias, {experts}), groups, top_groups, float(scale)};
  Tensor weights = floats(tokens, k), chosen = at::detail::empty_cpu({tokens, k}, at::kInt);
  auto* const indices = static_cast<int32_t*>(chosen.data_ptr());
  run("route", &Kernels::route, rows, tokens, experts, routing, data(weights), indices);
  if (graph_is_calling && counts_experts) {
    std::vector<int64_t>& load = expert_load[layer];
    load.resize(experts);
    for (int64_t pair = 0; pair < tokens * k; ++pair) ++load[indices[pair]];
  }
  return {std::move(weights), std::move(chosen)};
}

Tensor expert_linear(const Tensor& x, const Tensor& chosen, const Tensor& packed, int64_t format, int64_t outputs,
                     int64_t inputs, int64_t first, int64_t count, const MaybeTensor& slots, const MaybeTensor& factors,
                     const MaybeTensor& entries, int64_t projection) {
  const Routes routes = routes_of(chosen, x, inputs);
  const Stack stack = stack_of(packed, format, outputs, inputs, first, count);
  const auto check = [&](const Adapters& all, int64_t slot, int64_t room) { check_expert_slot(all, slot, room, stack); };
  const Adapters adapters = adapters_for(x, slots, factors, entries, projection, 1, check);
  Tensor out = floats(routes.tokens, routes.k * outputs);
  run("expert_linear", &Kernels::expert_linear, data(x), routes, stack, adapters, data(out));
  return out;
}

Tensor combine(const Tensor& y, const Tensor& weights) {
  const float* scales = checked<float>("weights", weights, {kAny, kAny});
  const int64_t tokens = weights.size(0), k = weights.size(1), width = y.size(-1) / std::max<int64_t>(k, 1);
  Tensor out = floats(tokens, width);
  run("combine", &Kernels::combine, checked<float>("y", y, {tokens, k * width}), scales, tokens, k, width, data(out));
  return out;
}

Tensor expert_linear_backward(const Tensor& d_out, const Tensor& chosen, const Tensor& packed, int64_t format,
                              int64_t inputs, int64_t first, int64_t count) {
  const int64_t outputs = d_out.size(-1) / std::max<int64_t>(chosen.size(-1), 1);
  const Routes routes = routes_of(chosen, d_out, outputs);
  Tensor d_x = floats(routes.tokens, routes.k * inputs);
  run("expert_linear_backward", &Kernels::expert_linear_backward, data(d_out), routes,
      stack_of(packed, format, outputs, inputs, first, count), data(d_x));
  return d_x;
}

void expert_lora_backward(const Tensor& d_out, const Tensor& x, const Tensor& chosen, int64_t inputs, int64_t first,
                          int64_t count, const Tensor& factors, const Tensor& entries, int64_t projection,
                          const Tensor& d_factors, const MaybeTensor& d_x) {
  const Routes routes = routes_of(chosen, x, inputs);
  const int64_t outputs = d_out.size(-1) / routes.k;
  const Stack shape{{nullptr, Format::bf16, outputs, inputs}, first, count, 0};
  const Adapters adapter = adapters_of(x, factors, entries, projection, 1);
  TORCH_CHECK(count > 0 && factors.size(0) > 0, "expert_lora_backward needs at least one expert and one adapter slot");
  check_expert_slot(adapter, 0, adapter.slot_floats, shape);
  run("expert_lora_backward", &Kernels::expert_lora_backward,
      checked<float>("d_out", d_out, {routes.tokens, routes.k * outputs}), routes, shape, adapter,
      checked<float>("d_factors", d_factors, {adapter.slot_floats}),
      d_x ? checked<float>("d_x", *d_x, {routes.tokens, routes.k * inputs}) : nullptr);
}

void define_expert_ops(torch::Library& m) {
  m.def("lt_route(Tensor logits, int k, int normalize, Tensor? bias, int groups, int top_groups, float scale, "
        "int layer) -> (Tensor, Tensor)");
  m.def("lt_expert_linear(Tensor x, Tensor chosen, Tensor packed, int format, int outputs, int inputs, int first, "
        "int count, Tensor? slots, Tensor? factors, Tensor? entries, int projection) -> Tensor");
  m.def("lt_combine(Tensor y, Tensor weights) -> Tensor");
  m.def("expert_linear_backward", expert_linear_backward);
  m.def("expert_lora_backward(Tensor d_out, Tensor x, Tensor chosen, int inputs, int first, int count, Tensor factors, "
        "Tensor entries, int projection, Tensor(a!) d_factors, Tensor(b!)? d_x) -> ()", expert_lora_backward);
  m.def("expert_load", [](int64_t layer) { return expert_load[layer]; });
  m.def("count_experts", [](bool on) { counts_experts = on; });
}

}  // namespace
}  // namespace lt
