// The backward kernels as PyTorch operators. Training calls them eagerly; no graph does.
#pragma once

#include <torch/library.h>

#include "arguments.h"

namespace lt {
namespace {

Tensor linear_backward(const Tensor& d_out, const Tensor& packed, int64_t format, int64_t inputs) {
  const float* rows = checked<float>("d_out", d_out, {kAny, kAny});
  const int64_t tokens = d_out.size(0);
  Tensor d_x = floats(tokens, inputs);
  const Matrix weight = matrix(packed, format, d_out.size(1), inputs);
  if (tokens > 0) run("linear_backward", &Kernels::linear_backward, rows, tokens, weight, data(d_x));
  return d_x;
}

void lora_backward(const Tensor& d_out, const Tensor& x, const Tensor& factors, const Tensor& entries, int64_t first,
                   int64_t parts, const Tensor& d_factors, const MaybeTensor& d_x) {
  const Adapters adapter = adapters_of(x, factors, entries, first, parts);
  const int64_t tokens = x.size(0), inputs = x.size(1);
  const float* rows = checked<float>("d_out", d_out, {tokens, kAny});
  check_index("slot", 0, factors.size(0));
  check_slot(adapter, 0, adapter.slot_floats, inputs, d_out.size(1));
  run("lora_backward", &Kernels::lora_backward, rows, tokens, inputs, d_out.size(1), adapter,
      checked<float>("d_factors", d_factors, {adapter.slot_floats}),
      d_x ? checked<float>("d_x", *d_x, {tokens, inputs}) : nullptr);
}

Tensor add_norm_backward(const Tensor& sum, const Tensor& d_normed, const Tensor& d_sum, const Tensor& weight,
                         double eps, bool centered) {
  const float* rows = checked<float>("sum", sum, {kAny, kAny});
  const int64_t tokens = sum.size(0), width = sum.size(1);
  Tensor d_x = floats(tokens, width);
  run("add_norm_backward", &Kernels::add_norm_backward, rows, checked<float>("d_normed", d_normed, {tokens, width}),
      checked<float>("d_sum", d_sum, {tokens, width}), tokens, width, checked<float>("weight", weight, {width}),
      centered, eps, data(d_x));
  return d_x;
}

Tensor gated_act_backward(const Tensor& gate_up, const Tensor& d_out, int64_t kind, double alpha, double limit) {
  const Activation activation = activation_of(kind, alpha, limit);
  const float* rows = checked<float>("d_out", d_out, {kAny, kAny});
  const int64_t tokens = d_out.size(0), width = d_out.size(1), inputs = activation.halves() * width;
  Tensor d_gate_up = floats(tokens, inputs);
  run("gated_act_backward", &Kernels::gated_act_backward, checked<float>("gate_up", gate_up, {tokens, inputs}), rows,
      tokens, width, activation, data(d_gate_up));
  return d_gate_up;
}

Tensor rope_backward(const MaybeTensor& qkv, const Tensor& d_out, const Tensor& positions, const Tensor& frequencies,
                     const MaybeTensor& query_norm, const MaybeTensor& key_norm, int64_t queries, int64_t keys,
                     int64_t dim, double eps, double scale) {
  const Rope rope = rope_of(d_out, positions, frequencies, query_norm, key_norm, queries, keys, dim, eps, scale);
  const int64_t tokens = d_out.size(0);
  TORCH_CHECK(qkv || !query_norm, "rope_backward needs qkv when there are query and key norms");
  Tensor d_qkv = floats(tokens, rope.width);
  run("rope_backward", &Kernels::rope_backward, or_null("qkv", qkv, {tokens, rope.width}), data(d_out), tokens, rope,
      data(d_qkv));
  return d_qkv;
}

void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& rows, int64_t first, int64_t end,
                        int64_t queries, int64_t kv, int64_t window, double scale, double softcap, int64_t latent,
                        const MaybeTensor& sinks, bool fp8, int64_t first_head, int64_t end_head, const Tensor& d_qkv,
                        const MaybeTensor& d_sinks, const MaybeTensor& reach) {
  const Heads heads = heads_of(qkv, queries, kv, window, scale, softcap, latent, sinks);
  const float* projected = checked<float>("qkv", qkv, {kAny, heads.width()});
  const int64_t tokens = qkv.size(0);
  const Path path{checked<int32_t>("rows", rows, {kAny}), first, end, fp8, first_head, end_head - first_head,
                  reach ? checked<int32_t>("reach", *reach, {tokens}) : nullptr};
  check_index("the first head", first_head, end_head);
  check_index("the last head", end_head - 1, kv);
  check_index("the first query", first, end);
  check_index("the last query", end - 1, rows.size(0));
  for (int64_t position = 0; position < rows.size(0); ++position) check_index("row", path.rows[position], tokens);
  for (int64_t position = first; reach && position < end; ++position) {
    const int64_t least = std::max(position, position > first ? path.reach_of(position - 1) : 0);
    check_index("reach", path.reach_of(position) - least, rows.size(0) - least);
  }
  run("attention_backward", &Kernels::attention_backward, projected,
      checked<float>("d_out", d_out, {tokens, queries * heads.dim}), heads, path,
      checked<float>("d_qkv", d_qkv, {tokens, heads.width()}),
      d_sinks ? checked<float>("d_sinks", *d_sinks, {tokens, queries}) : nullptr);
}

void define_backward_ops(torch::Library& m) {
  m.def("linear_backward", linear_backward);
  m.def("lora_backward(Tensor d_out, Tensor x, Tensor factors, Tensor entries, int first, int parts, "
        "Tensor(a!) d_factors, Tensor(b!)? d_x) -> ()", lora_backward);
  m.def("add_norm_backward", add_norm_backward);
  m.def("gated_act_backward", gated_act_backward);
  m.def("rope_backward", rope_backward);
  m.def("attention_backward(Tensor qkv, Tensor d_out, Tensor rows, int first, int end, int heads, int kv_heads, "
        "int window, float scale, float softcap, int latent, Tensor? sinks, bool fp8, int first_head, int end_head, "
        "Tensor(a!) d_qkv, Tensor(b!)? d_sinks, Tensor? reach) -> ()", attention_backward);
}

}  // namespace
}  // namespace lt
