// Converts PyTorch tensors to kernel arguments. The kernels do no validation, so every argument is checked here.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <array>

#include "kernels.h"
#include "recorder.h"

namespace lt {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

const Kernels* active = &portable;

template <class Kernel, class... Args>
void run(const char* name, Kernel Kernels::*kernel, const Args&... args) {
  const void* weight = nullptr;
  const auto note = [&]<class Arg>(const Arg& arg) {
    if constexpr (std::is_same_v<Arg, Matrix>) weight = arg.data;
    if constexpr (std::is_same_v<Arg, Stack>) weight = arg.matrix.data;
  };
  (note(args), ...);
  const auto began = Clock::now();
  (active->*kernel)(args...);
  recorder.add(name, weight, began);
}

constexpr int64_t kAny = -1;

template <class T>
T* checked(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape) {
  constexpr auto dtype = c10::CppTypeToScalarType<T>::value;
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
  const auto sizes = tensor.sizes();
  TORCH_CHECK(tensor.scalar_type() == dtype && tensor.is_contiguous() &&
                  std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits),
              name, " must be a contiguous ", dtype, " tensor of shape ", at::IntArrayRef(shape), " (-1 is any size), ",
              "not ", tensor.scalar_type(), " of shape ", sizes, " and strides ", tensor.strides());
  return static_cast<T*>(tensor.data_ptr());
}

const float* or_null(const char* name, const MaybeTensor& tensor, std::initializer_list<int64_t> shape) {
  return tensor ? checked<float>(name, *tensor, shape) : nullptr;
}

void check_index(const char* name, int64_t index, int64_t size) {
  TORCH_CHECK(0 <= index && index < size, name, " ", index, " is outside [0, ", size, ")");
}

// Allocates a tensor that may live for any length of time, and so would fragment the arena.
Tensor outside_arena(int64_t rows, int64_t columns, at::ScalarType dtype) {
  return at::detail::empty_generic({rows, columns}, c10::GetDefaultCPUAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
}

// A decode step creates about 300 small outputs, and allocating them takes 5% of its time. So while a compiled graph is
// running, a recent output with no other references is reused. Eager callers get new ones, as they may attach state.
constexpr int64_t kRecycledFloats = 1 << 15;
thread_local bool graph_is_calling = false;

Tensor floats(int64_t rows, int64_t columns) {
  if (!graph_is_calling || rows * columns > kRecycledFloats) return at::detail::empty_cpu({rows, columns}, at::kFloat);
  struct Recent {
    int64_t rows = -1, columns = -1;
    Tensor tensor;
  };
  thread_local std::array<Recent, 16> recent;
  thread_local size_t oldest = 0;
  for (const Recent& r : recent) {
    if (r.rows == rows && r.columns == columns && r.tensor.use_count() == 1 && r.tensor.storage().unique())
      return r.tensor;
  }
  Recent& slot = recent[oldest++ % recent.size()];
  slot = {rows, columns, outside_arena(rows, columns, at::kFloat)};
  return slot.tensor;
}

float* data(const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); }

Matrix matrix(const Tensor& packed, int64_t format, int64_t outputs, int64_t inputs) {
  check_index("format", format, std::ssize(kGeometries));
  Matrix weight{nullptr, static_cast<Format>(format), outputs, inputs};
  weight.data = checked<uint8_t>("the packed weight", packed, {weight.bytes()});
  return weight;
}

Heads heads_of(const Tensor& qkv, int64_t queries, int64_t kv, int64_t window, double scale, double softcap,
               int64_t latent, const MaybeTensor& sinks) {
  TORCH_CHECK(window >= 0, "a window cannot have ", window, " positions");
  TORCH_CHECK(kv > 0 && queries > 0 && queries % kv == 0, queries, " query heads cannot share ", kv, " KV heads");
  Heads heads{queries, kv, 1, window, float(scale), float(softcap), latent != 0, or_null("sinks", sinks, {queries})};
  heads.dim = qkv.size(-1) / heads.width();
  return heads;
}

Activation activation_of(int64_t kind, double alpha, double limit) {
  check_index("activation", kind, Activation::relu2 + 1);
  return {static_cast<Activation::Kind>(kind), float(alpha), float(limit)};
}

// `rows` is the op's input, or the gradient of its output.
Rope rope_of(const Tensor& rows, const Tensor& positions, const Tensor& frequencies, const MaybeTensor& query_norm,
             const MaybeTensor& key_norm, int64_t queries, int64_t keys, int64_t dim, double eps, double scale) {
  checked<float>("qkv", rows, {kAny, kAny});
  const float* table = checked<float>("frequencies", frequencies, {kAny, kAny});
  const int64_t tokens = rows.size(0), width = rows.size(1), pairs = frequencies.size(1);
  TORCH_CHECK(queries >= 0 && keys >= 0 && 2 * pairs <= dim && (queries + keys) * dim <= width, "a row of ", width,
              " cannot hold ", queries + keys, " heads of ", dim, " with ", pairs, " rotated pairs");
  TORCH_CHECK(key_norm.has_value() == (query_norm && keys), "query_norm and key_norm must be given together");
  const int64_t axes = positions.dim() == 2 ? frequencies.size(0) : 0;
  const int32_t* places = axes ? checked<int32_t>("positions", positions, {tokens, axes})
                               : checked<int32_t>("positions", positions, {tokens});
  for (int64_t i = 0; i < positions.numel(); ++i)
    check_index("position", places[i], (axes ? 1 : frequencies.size(0)) * kLongRope);
  return {width, queries, keys, dim, pairs, places, table, or_null("query_norm", query_norm, {dim}),
          or_null("key_norm", key_norm, {dim}), float(eps), float(scale), axes};
}

// The adapters of the layer whose `parts` projections start at `first`. `slots` is left null.
Adapters adapters_of(const Tensor& x, const Tensor& factors, const Tensor& entries, int64_t first, int64_t parts) {
  const float* floats = checked<float>("the adapters' factors", factors, {kAny, kAny});
  const int32_t* words =
      checked<int32_t>("the adapters' entries", entries, {factors.size(0), kAny, sizeof(LoraEntry) / 4});
  TORCH_CHECK(0 <= first && 0 <= parts && first + parts <= entries.size(1), "the adapters' entries lack a projection");
  return {checked<float>("x", x, {kAny, kAny}), nullptr, floats, factors.size(1),
          reinterpret_cast<const LoraEntry*>(words) + first, entries.size(1), parts};
}

// Returns empty adapters if no token has a slot. Otherwise calls `check` on each slot that is used, with the floats
// from its start to the end of the last slot, since a large adapter runs on into the slots after its own.
template <class Check>
Adapters adapters_for(const Tensor& x, const MaybeTensor& slots, const MaybeTensor& factors, const MaybeTensor& entries,
                      int64_t first, int64_t parts, const Check& check) {
  const int64_t tokens = x.size(0);
  const int32_t* chosen = slots ? checked<int32_t>("slots", *slots, {tokens}) : nullptr;
  if (!chosen || std::none_of(chosen, chosen + tokens, [](int32_t slot) { return slot >= 0; })) return {};
  Adapters adapters = adapters_of(x, factors.value(), entries.value(), first, parts);
  adapters.slots = chosen;
  for (int64_t t = 0; t < tokens; ++t) {
    if (chosen[t] < 0 || (t > 0 && chosen[t] == chosen[t - 1])) continue;
    check_index("slot", chosen[t], factors->size(0));
    check(adapters, chosen[t], (factors->size(0) - chosen[t]) * adapters.slot_floats);
  }
  return adapters;
}

void check_slot(const Adapters& adapters, int64_t slot, int64_t room, int64_t inputs, int64_t outputs) {
  for (int64_t part = 0; part < adapters.parts; ++part) {
    const LoraEntry& entry = adapters.entries[slot * adapters.projections + part];
    TORCH_CHECK(std::min({entry.offset, entry.rank, entry.column, entry.outputs}) >= 0 &&
                    int64_t{entry.column} + entry.outputs <= outputs &&
                    entry.offset + entry.rank * (inputs + entry.outputs) <= room,
                "the factors in slot ", slot, " do not fit their layer");
  }
}

}  // namespace
}  // namespace lt
