// Packed weights of any format: packing them, multiplying by them, and reading single rows back for the embedding.
#pragma once

#include "float_formats.h"
#include "integer_formats.h"
#include "lora.h"
#include "threads.h"

namespace lt {
namespace {

template <class Call>
void with_format(Format format, const Call& call) {
  switch (format) {
    case Format::bf16: return call(Bf16{});
    case Format::f16: return call(F16{});
    case Format::fp8: return call(Fp8{});
    case Format::fp8_block: return call(Fp8Block{});
    case Format::int8: return call(Int8{});
    case Format::nvfp4: return call(Nvfp4{});
    case Format::mxfp4: return call(Mxfp4{});
    case Format::int4: case Format::int4_g64: case Format::int4_g32:
    case Format::int4_actorder: case Format::int4_g64_actorder: case Format::int4_g32_actorder: return call(Int4{});
  }
}

inline const float* factors_of(Matrix matrix) {
  return matrix.geometry().has_factors ? matrix.words<float>() : nullptr;
}

void pack(const Unpacked& weight, Matrix packed) {
  // Padding is multiplied too, and must not be NaN. A page is placed on the NUMA node that first writes to it, so each
  // panel is cleared in the task that will multiply by it.
  parallel_for(packed.panels(), [&](int64_t panel) {
    for (int64_t plane = 0; plane < kPlanes; ++plane)
      std::memset(first_line(packed, panel) + plane * plane_bytes(packed), 0, packed.panel_bytes() / kPlanes);
  });
  std::memset(packed.words<uint8_t>(), 0, packed.bytes() - packed.code_bytes());
  if (weight.factors) std::copy_n(weight.factors, packed.outputs, packed.words<float>());
  if (int32_t* const order = packed.order())
    for (int64_t k = 0; k < packed.inputs; ++k) order[k] = weight.order ? weight.order[k] : k;
  if (packed.format == Format::fp8_block) Fp8Block::pack_scales(weight, packed);
  with_format(packed.format, [&]<class F>(F) {
    parallel_for(packed.panels(), [&](int64_t panel) { F::pack(weight, packed, panel); });
  });
}

void embed(const int32_t* ids, int64_t tokens, Matrix table, float* out) {
  with_format(table.format, [&]<class F>(F) {
    parallel_for(tokens, [&](int64_t t) {
      const Matrix local = table;  // a local copy lets the compiler compute its geometry once
      const float factor = factors_of(table) ? factors_of(table)[ids[t]] : 1;
      const int32_t* const order = std::is_same_v<F, Int4> ? local.order() : nullptr;
      for (int64_t k = 0, row = ids[t]; k < local.inputs; ++k)
        out[t * local.inputs + (order ? order[k] : k)] = F::value(local, row, k) * factor;
    });
  });
}

// Converts activations to what `weight` is multiplied by. They are valid until this thread prepares others.
template <class F>
auto prepare_for(Matrix weight, const float* x, int64_t tokens) {
  if constexpr (std::is_same_v<F, Int4>) return F::prepare(x, tokens, weight.inputs, weight.order());
  else return F::prepare(x, tokens, weight.inputs);
}

// Computes one panel's outputs for one block of tokens, with their factors and bias. Token t's row starts at `out(t)`.
template <class F, class Activations, class Out>
LT_INLINE void multiply_panel(Matrix weight, int64_t panel, Activations all, const TokenBlocks& blocks, int64_t block,
                              const float* bias, ExtraFetch extra, const Out& out) {
  const int64_t start = blocks.first(block), tokens = blocks.height(block);
  thread_local Scratch<> scratch;
  float* const sums = scratch.reserve(tokens * kPanel);
  const float* const factors = factors_of(weight);
  const int64_t columns = columns_of(weight, panel), first = panel * kPanel;
  if (factors) prefetch_floats(factors + first, kPanel);

  // Writes `count` tokens' rows, from the start of `sums`.
  const auto finish = [&](int64_t from, int64_t count) __attribute__((always_inline)) {
    Vec factor[kPanel / kLanes], shift[kPanel / kLanes];
    for (int64_t i = 0; i < columns; i += kLanes) {
      factor[i / kLanes] = (factors ? load(factors + first + i) : splat(1)) * F::kFactor;
      shift[i / kLanes] = bias ? load(bias + first + i, columns - i) : Vec{};
    }
    for (int64_t t = 0; t < count; ++t) {  // rows are far apart, so each is visited once
      float* const row = out(start + from + t) + first;
      LT_UNROLL for (int i = 0; i < kPanel; i += 16) __builtin_prefetch(row + 2 * kPanel + i, 1, kToL2);  // for a later panel
      for (int64_t i = 0; i < columns; i += kLanes)
        store(row + i, fma(load(sums + t * kPanel + i), factor[i / kLanes], shift[i / kLanes]), columns - i);
    }
  };
  const auto x = F::block(all, start, weight.inputs);
#if defined(LT_VNNI) && !defined(LT_AMX)
  if constexpr (requires { typename F::Group; })
    if (tokens >= kManyIntegerTokens) return multiply_strips<F>(weight, panel, x, tokens, sums, finish);
#endif
  F::multiply(weight, panel, x, tokens, extra, sums);
  finish(0, tokens);
}

void linear(const float* x, int64_t tokens, Matrix weight, const float* bias, const Adapters& adapters, float* out) {
  const LowRank low_rank(adapters, tokens, weight.inputs);
  with_format(weight.format, [&]<class F>(F) {
    const auto activations = prepare_for<F>(weight, x, tokens);
    const TokenBlocks blocks(tokens);
    parallel_for(blocks.count * weight.panels(), [&, panels = weight.panels()](int64_t task) {
      const int64_t block = blocks.count > 1 ? task / panels : 0, panel = task - block * panels;
      const ExtraFetch extra = low_rank.prefetch_for(panel, panels);
      if constexpr (kWritesInPlace<F>) {  // a tile's stores overlap with the next tile's FMAs, and a later copy's do not
        const int64_t first = blocks.first(block);
        if (!bias && columns_of(weight, panel) == kPanel)
          return F::multiply(weight, panel, activations.from(first), blocks.height(block), extra,
                             out + first * weight.outputs + panel * kPanel, weight.outputs);
      }
      multiply_panel<F>(weight, panel, activations, blocks, block, bias, extra,
                        [out, width = weight.outputs](int64_t t) { return out + t * width; });
    });
  });
  low_rank.add_to({out, weight.outputs});
}

}  // namespace
}  // namespace lt
