// The kernels as PyTorch operators, the choice of variant, and the C entry points that an AOTInductor graph calls.
#include <torch/library.h>

#include <cstdio>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "arguments.h"
#include "backward_ops.h"
#include "collective_ops.h"
#include "expert_ops.h"
#include "meter_ops.h"
#include "pack_ops.h"
#include "recurrent_ops.h"
#include "sparse_ops.h"
#include "threads.h"

#if defined(__x86_64__)
#include "tile_check.h"
#endif

namespace lt {
namespace {

Tensor embed(const Tensor& ids, const Tensor& packed, int64_t format, int64_t vocab, int64_t width) {
  const int32_t* tokens = checked<int32_t>("ids", ids, {kAny});
  for (int64_t t = 0; t < ids.size(0); ++t) check_index("token", tokens[t], vocab);
  Tensor out = floats(ids.size(0), width);
  run("embed", &Kernels::embed, tokens, ids.size(0), matrix(packed, format, vocab, width), data(out));
  return out;
}

Tensor linear(const Tensor& x, const Tensor& packed, const MaybeTensor& bias, int64_t format, int64_t outputs,
              const MaybeTensor& slots, const MaybeTensor& factors, const MaybeTensor& entries, int64_t first,
              int64_t parts, const MaybeTensor& thinned) {
  const float* rows = checked<float>("x", x, {kAny, kAny});
  const int64_t tokens = x.size(0), inputs = x.size(1);
  Adapters adapters = adapters_for(x, slots, factors, entries, first, parts,
                                   [&](const Adapters& all, int64_t slot, int64_t room) {
                                     check_slot(all, slot, room, inputs, outputs);
                                   });
  if (thinned) adapters.x = checked<float>("thinned", *thinned, {tokens, inputs});  // `x` after LoRA's dropout
  Tensor out = floats(tokens, outputs);
  if (tokens > 0) {
    run("linear", &Kernels::linear, rows, tokens, matrix(packed, format, outputs, inputs), or_null("bias", bias,
        {outputs}), adapters, data(out));
  }
  return out;
}

std::tuple<Tensor, Tensor> add_norm(const Tensor& x, const MaybeTensor& residual, const Tensor& weight, double eps,
                                    const MaybeTensor& bias) {
  const float* rows = checked<float>("x", x, {kAny, kAny});
  const int64_t tokens = x.size(0), width = x.size(1);
  Tensor normed = floats(tokens, width), sum = floats(tokens, width);
  run("add_norm", &Kernels::add_norm, rows, or_null("residual", residual, {tokens, width}), tokens, width,
      checked<float>("weight", weight, {width}), or_null("bias", bias, {width}), eps, data(normed), data(sum));
  return {std::move(normed), std::move(sum)};
}

std::tuple<Tensor, Tensor> reduce_add_norm(const Tensor& x, int64_t tag, const MaybeTensor& residual,
                                           const Tensor& weight, double eps, const MaybeTensor& bias) {
  return add_norm(all_reduce(x, tag), residual, weight, eps, bias);
}

Tensor gated_act(const Tensor& gate_up, int64_t kind, double alpha, double limit) {
  const Activation activation = activation_of(kind, alpha, limit);
  const int64_t width = gate_up.size(-1) / activation.halves();
  const float* rows = checked<float>("gate_up", gate_up, {kAny, activation.halves() * width});
  Tensor out = floats(gate_up.size(0), width);
  run("gated_act", &Kernels::gated_act, rows, gate_up.size(0), width, activation, data(out));
  return out;
}

Tensor rope(const Tensor& qkv, const Tensor& positions, const Tensor& frequencies, const MaybeTensor& query_norm,
            const MaybeTensor& key_norm, int64_t queries, int64_t keys, int64_t dim, double eps, double scale) {
  const Rope settings = rope_of(qkv, positions, frequencies, query_norm, key_norm, queries, keys, dim, eps, scale);
  Tensor out = floats(qkv.size(0), settings.width);
  run("rope", &Kernels::rope, data(qkv), qkv.size(0), settings, data(out));
  return out;
}

PagedCache cache_of(const Tensor& pages, const Tensor& positions, const Tensor& rows, const Tensor& tables, Heads heads,
                    int64_t tokens) {
  PagedCache cache{nullptr, pages.scalar_type() == at::kByte, checked<int32_t>("positions", positions, {tokens}),
                   checked<int32_t>("rows", rows, {tokens}), checked<int32_t>("tables", tables, {kAny, kAny}),
                   tables.size(-1), pages.stride(0) / kPanel};
  const std::initializer_list<int64_t> shape{kAny, heads.kv, heads.sides(), cache.lines(heads.dim), kPanel};
  const Tensor contiguous = pages.is_contiguous() ? pages : pages.narrow(0, 0, 1);  // each page is, at least
  if (cache.fp8) cache.pages = checked<uint8_t>("pages", contiguous, shape);
  else cache.pages = checked<at::Half>("pages", contiguous, shape);
  TORCH_CHECK(pages.stride(0) % kPanel == 0, "the stride of pages must be a multiple of ", kPanel);
  for (int64_t t = 0, sequences = tables.size(0); t < tokens; ++t) {
    check_index("table row", cache.rows[t], sequences);
    check_index("position", cache.positions[t], cache.table_width * kPanel);
  }
  for (int64_t i = 0, count = tables.numel(), blocks = pages.size(0); i < count; ++i)
    check_index("block", cache.tables[i], blocks);
  return cache;
}

void write_kv(const Tensor& qkv, const Tensor& pages, const Tensor& positions, const Tensor& rows, const Tensor& tables,
              int64_t queries, int64_t kv) {
  const Heads heads = heads_of(qkv, queries, kv, 0, 0, 0, 0, {});
  run("write_kv", &Kernels::attention, checked<float>("qkv", qkv, {kAny, heads.width()}), qkv.size(0), heads,
      cache_of(pages, positions, rows, tables, heads, qkv.size(0)), nullptr);
}

Tensor attention(const Tensor& qkv, const Tensor& pages, const Tensor& positions, const Tensor& rows,
                 const Tensor& tables, int64_t queries, int64_t kv, int64_t window, double scale, double softcap,
                 int64_t latent, const MaybeTensor& sinks, int64_t causal, const MaybeTensor& given_reach) {
  const Heads heads = heads_of(qkv, queries, kv, window, scale, softcap, latent, sinks);
  TORCH_CHECK(causal || !window, "only causal attention has a window");
  const float* projected = checked<float>("qkv", qkv, {kAny, heads.width()});
  const int64_t tokens = qkv.size(0);
  PagedCache cache = cache_of(pages, positions, rows, tables, heads, tokens);
  std::vector<int32_t> reach;
  if (!causal) {
    std::vector<int32_t> last(tables.size(0));
    for (int64_t t = 0; t < tokens; ++t) last[cache.rows[t]] = std::max(last[cache.rows[t]], cache.positions[t]);
    for (int64_t t = 0; t < tokens; ++t) reach.push_back(last[cache.rows[t]]);
    cache.reach = reach.data();
  } else if (given_reach) {
    cache.reach = checked<int32_t>("reach", *given_reach, {tokens});
    for (int64_t t = 0; t < tokens; ++t) {  // a query tile's last token must see the furthest
      const bool follows = t && cache.rows[t] == cache.rows[t - 1] && cache.positions[t] == cache.positions[t - 1] + 1;
      const int64_t least = std::max(cache.positions[t], follows ? cache.reach[t - 1] : 0);
      check_index("reach", cache.reach[t] - least, cache.table_width * kPanel - least);
    }
  }
  Tensor out = floats(tokens, queries * heads.dim);
  run("attention", &Kernels::attention, projected, tokens, heads, cache, data(out));
  return out;
}

Tensor log_softmax(const Tensor& logits) {
  const float* rows = checked<float>("logits", logits, {kAny, kAny});
  Tensor out = floats(logits.size(0), logits.size(1));
  run("log_softmax", &Kernels::log_softmax, rows, logits.size(0), logits.size(1), data(out));
  return out;
}

std::vector<int64_t> sample(const Tensor& logits, at::ArrayRef<double> settings) {
  const float* rows = checked<float>("logits", logits, {kAny, kAny});
  std::vector<int64_t> tokens(logits.size(0));
  TORCH_CHECK(settings.size() * sizeof(double) == tokens.size() * sizeof(Sampling), "each row needs five settings");
  run("sample", &Kernels::sample, rows, logits.size(0), logits.size(1),
      reinterpret_cast<const Sampling*>(settings.data()), tokens.data());
  return tokens;
}

// The variants that this CPU supports, from the most basic to the best.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found{&portable};
#if defined(__x86_64__)
  // Every CPU with these two also has F16C, which older compilers cannot test for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq"))
    return found;
  found.push_back(&avx512);
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.push_back(&avx512_vnni);
  if (!__builtin_cpu_supports("avx512bf16")) return found;
  static const Kernels amx_model = [] {  // for tests: it is far slower than the others, so it is never the last
    Kernels copy = amx;
    copy.name = "amx_model";
    return copy;
  }();
  static const bool has_tiles = tiles_work();
  found.insert(found.end(), {&amx_model, &avx512_bf16});
  if (has_tiles) found.push_back(&amx);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon);
#endif
  return found;
}

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const Kernels* variant : supported()) names.emplace_back(variant->name);
  return names;
}

void configure(const std::string& variant, int64_t thread_count, const std::vector<int64_t>& cpus) {
  TORCH_CHECK(cpus.empty() || std::ssize(cpus) == thread_count, "each thread needs one CPU to be pinned to");
  const auto all = supported();
  const auto chosen = std::find_if(all.begin(), all.end(), [&](const Kernels* k) { return variant == k->name; });
  TORCH_CHECK(chosen != all.end(), "this CPU cannot run the ", variant, " kernels");
  active = *chosen;
#if defined(__x86_64__)
  tiles_are_modelled = variant == "amx_model";
#endif
  set_threads(static_cast<int>(thread_count), cpus);
}

// No exception may cross a C entry point. The compiled graph raises its own when it sees the status.
template <class Call>
int32_t status_of(const Call& call) {
  int32_t status = 0;
  graph_is_calling = true;
  try {
    call();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    status = 1;
  }
  graph_is_calling = false;
  return status;
}

MaybeTensor maybe(Tensor** handle) { return handle ? MaybeTensor(**handle) : std::nullopt; }

void return_pair(std::tuple<Tensor, Tensor> results, Tensor** first, Tensor** second) {
  *first = new Tensor(std::move(std::get<0>(results)));
  *second = new Tensor(std::move(std::get<1>(results)));
}

}  // namespace

TORCH_LIBRARY(ltserve, m) {
  m.def("lt_embed(Tensor ids, Tensor packed, int format, int vocab, int width) -> Tensor");
  m.def("lt_linear(Tensor x, Tensor packed, Tensor? bias, int format, int outputs, "
        "Tensor? slots, Tensor? factors, Tensor? entries, int first, int parts, Tensor? thinned) -> Tensor");
  m.def("lt_add_norm(Tensor x, Tensor? residual, Tensor weight, float eps, Tensor? bias) -> (Tensor, Tensor)");
  m.def("lt_all_reduce(Tensor x, int tag) -> Tensor");
  m.def("lt_reduce_add_norm(Tensor x, int tag, Tensor? residual, Tensor weight, float eps, Tensor? bias) "
        "-> (Tensor, Tensor)");
  m.def("lt_gated_act(Tensor gate_up, int kind, float alpha, float limit) -> Tensor");
  m.def("lt_rope(Tensor qkv, Tensor positions, Tensor frequencies, Tensor? query_norm, Tensor? key_norm, "
        "int heads, int key_heads, int dim, float eps, float scale) -> Tensor");
  m.def("lt_attention(Tensor qkv, Tensor(a!) pages, Tensor positions, Tensor rows, Tensor tables, "
        "int heads, int kv_heads, int window, float scale, float softcap, int latent, Tensor? sinks, int causal, "
        "Tensor? reach) -> Tensor");

  // These run outside the graph.
  m.def("write_kv(Tensor qkv, Tensor(a!) pages, Tensor positions, Tensor rows, Tensor tables, int heads, int kv_heads) "
        "-> ()", write_kv);
  m.def("log_softmax", log_softmax);
  m.def("sample", sample);
  m.def("variants", variants);
  m.def("configure(str variant, int threads, int[] cpus=[]) -> ()", configure);
  m.def("widest_loop", widest_loop);
  define_backward_ops(m);
  define_collective_ops(m);
  define_expert_ops(m);
  define_meter_ops(m);
  define_pack_ops(m);
  define_recurrent_ops(m);
  define_sparse_ops(m);
}

TORCH_LIBRARY_IMPL(ltserve, CPU, m) {
  m.impl("lt_embed", embed);
  m.impl("lt_linear", linear);
  m.impl("lt_add_norm", add_norm);
  m.impl("lt_all_reduce", all_reduce);
  m.impl("lt_reduce_add_norm", reduce_add_norm);
  m.impl("lt_gated_act", gated_act);
  m.impl("lt_rope", rope);
  m.impl("lt_attention", attention);
  m.impl("lt_route", route);
  m.impl("lt_expert_linear", expert_linear);
  m.impl("lt_combine", combine);
  m.impl("lt_conv", conv);
  m.impl("lt_scan", scan);
  m.impl("lt_gated_norm", gated_norm);
}

// AOTInductor names an entry point after the op without its namespace, hence the `lt_`. Its tensor handle is a pointer
// to a tensor, and the caller owns the results.
#pragma GCC visibility push(default)
extern "C" {

int32_t aoti_torch_cpu_lt_embed(Tensor* ids, Tensor* packed, int64_t format, int64_t vocab, int64_t width,
                                Tensor** out) {
  return status_of([&] { *out = new Tensor(embed(*ids, *packed, format, vocab, width)); });
}

int32_t aoti_torch_cpu_lt_linear(Tensor* x, Tensor* packed, Tensor** bias, int64_t format, int64_t outputs,
                                 Tensor** slots, Tensor** factors, Tensor** entries, int64_t first, int64_t parts,
                                 Tensor** thinned, Tensor** out) {
  return status_of([&] {
    *out = new Tensor(linear(*x, *packed, maybe(bias), format, outputs, maybe(slots), maybe(factors), maybe(entries),
                             first, parts, maybe(thinned)));
  });
}

int32_t aoti_torch_cpu_lt_add_norm(Tensor* x, Tensor** residual, Tensor* weight, double eps, Tensor** bias,
                                   Tensor** normed, Tensor** sum) {
  return status_of([&] { return_pair(add_norm(*x, maybe(residual), *weight, eps, maybe(bias)), normed, sum); });
}

int32_t aoti_torch_cpu_lt_all_reduce(Tensor* x, int64_t tag, Tensor** out) {
  return status_of([&] { *out = new Tensor(all_reduce(*x, tag)); });
}

int32_t aoti_torch_cpu_lt_reduce_add_norm(Tensor* x, int64_t tag, Tensor** residual, Tensor* weight, double eps,
                                          Tensor** bias, Tensor** normed, Tensor** sum) {
  return status_of([&] {
    return_pair(reduce_add_norm(*x, tag, maybe(residual), *weight, eps, maybe(bias)), normed, sum);
  });
}

int32_t aoti_torch_cpu_lt_gated_act(Tensor* gate_up, int64_t kind, double alpha, double limit, Tensor** out) {
  return status_of([&] { *out = new Tensor(gated_act(*gate_up, kind, alpha, limit)); });
}

int32_t aoti_torch_cpu_lt_rope(Tensor* qkv, Tensor* positions, Tensor* frequencies, Tensor** query_norm,
                               Tensor** key_norm, int64_t heads, int64_t key_heads, int64_t dim, double eps,
                               double scale, Tensor** out) {
  return status_of([&] {
    *out = new Tensor(rope(*qkv, *positions, *frequencies, maybe(query_norm), maybe(key_norm), heads, key_heads, dim,
                           eps, scale));
  });
}

int32_t aoti_torch_cpu_lt_attention(Tensor* qkv, Tensor* pages, Tensor* positions, Tensor* rows, Tensor* tables,
                                    int64_t heads, int64_t kv_heads, int64_t window, double scale, double softcap,
                                    int64_t latent, Tensor** sinks, int64_t causal, Tensor** reach, Tensor** out) {
  return status_of([&] {
    *out = new Tensor(attention(*qkv, *pages, *positions, *rows, *tables, heads, kv_heads, window, scale, softcap,
                                latent, maybe(sinks), causal, maybe(reach)));
  });
}

int32_t aoti_torch_cpu_lt_route(Tensor* logits, int64_t k, int64_t normalize, Tensor** bias, int64_t groups,
                                int64_t top_groups, double scale, int64_t layer, Tensor** weights, Tensor** chosen) {
  return status_of([&] {
    return_pair(route(*logits, k, normalize, maybe(bias), groups, top_groups, scale, layer), weights, chosen);
  });
}

int32_t aoti_torch_cpu_lt_expert_linear(Tensor* x, Tensor* chosen, Tensor* packed, int64_t format, int64_t outputs,
                                        int64_t inputs, int64_t first, int64_t count, Tensor** slots, Tensor** factors,
                                        Tensor** entries, int64_t projection, Tensor** out) {
  return status_of([&] {
    *out = new Tensor(expert_linear(*x, *chosen, *packed, format, outputs, inputs, first, count, maybe(slots),
                                    maybe(factors), maybe(entries), projection));
  });
}

int32_t aoti_torch_cpu_lt_combine(Tensor* y, Tensor* weights, Tensor** out) {
  return status_of([&] { *out = new Tensor(combine(*y, *weights)); });
}

int32_t aoti_torch_cpu_lt_conv(Tensor* x, Tensor* weight, Tensor** bias, int64_t silu, Tensor* pages, Tensor* positions,
                               Tensor* rows, Tensor* blocks, Tensor* saves, int64_t first_page, Tensor** out) {
  return status_of([&] {
    *out = new Tensor(conv(*x, *weight, maybe(bias), silu, *pages, *positions, *rows, *blocks, *saves, first_page));
  });
}

int32_t aoti_torch_cpu_lt_scan(Tensor* queries, Tensor* keys, Tensor* values, Tensor* steps, Tensor** betas,
                               Tensor* log_rate, Tensor* step_bias, Tensor** skip, int64_t groups, double min_step,
                               double max_step, Tensor* pages, Tensor* positions, Tensor* rows, Tensor* blocks,
                               Tensor* saves, int64_t first_page, Tensor** out) {
  return status_of([&] {
    *out = new Tensor(scan(*queries, *keys, *values, *steps, maybe(betas), *log_rate, *step_bias, maybe(skip), groups,
                           min_step, max_step, *pages, *positions, *rows, *blocks, *saves, first_page));
  });
}

int32_t aoti_torch_cpu_lt_gated_norm(Tensor* x, Tensor* gate, Tensor* weight, int64_t group, double eps,
                                     int64_t gate_first, Tensor** out) {
  return status_of([&] { *out = new Tensor(gated_norm(*x, *gate, *weight, group, eps, gate_first)); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace lt
