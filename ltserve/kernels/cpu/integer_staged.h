// The integer matmul for many tokens, with VNNI or AMX. A panel is decoded once, and each strip of tokens then keeps its
// sums in registers. Products are exact and groups are summed in order, so the bits are those of `Integer::multiply`.
#pragma once

#include "integer_codes.h"

namespace lt {
namespace {

// One group of a panel's weights, decoded. With AVX-512, two vectors are the whole panel.
template <class F>
struct StagedGroup {
  Bits quads[2][F::kQuads];
  typename F::Block block;

  LT_INLINE Bits at(int i, int q) const { return quads[i][q]; }
};

// The result is valid until this thread stages another panel.
template <class F>
const StagedGroup<F>* stage_groups(Matrix matrix, int64_t panel) {
  thread_local Scratch<StagedGroup<F>> scratch;
  const int64_t groups = ceil_div(matrix.inputs, F::kGroup), shift = F::log2_block(matrix);
  StagedGroup<F>* const staged = scratch.reserve(groups);
  const auto* const scales = F::scales_of(matrix, panel);
  GroupCodes codes = F::codes_of(matrix, panel, 0);
  for (int64_t g = 0; g < groups; ++g, codes.first += F::kGroupBytes) {
    LT_UNROLL for (int i = 0; i < 2; ++i) F::Codes::decode(codes, i * kLanes, staged[g].quads[i]);
    staged[g].block.decode(scales + (g * F::kGroup >> shift) * kPanel);
  }
  return staged;
}

#if defined(LT_AMX)

// The tiles compute each group's products for 16 tokens, and the vector units scale those of the group before.
template <class Unit, class F>
void dot_tiles(Matrix matrix, int64_t panel, const typename F::Group* x, int64_t stride, int64_t count, float* out) {
  const StagedGroup<F>* const staged = stage_groups<F>(matrix, panel);
  const int64_t groups = ceil_div(matrix.inputs, F::kGroup);
  TileConfig config;
  for (const int tile : {0, 1, 2, 3}) config.shape(tile, kTileHeight, kTileBytes);
  for (const int tile : {4, 5}) config.shape(tile, kTileHeight, F::kGroup);
  for (const int tile : {6, 7}) config.shape(tile, F::kQuads, kTileBytes);
  Unit::configure(config);
  for (int64_t first = 0; first < count; first += kTileHeight) {
    Ints products[2][kTileHeight][2];
    Vec sums[kTileHeight][2] = {};
    // Tiles are not renamed, so odd and even groups use different ones.
    const auto advance = [&]<int Turn>(int64_t g) __attribute__((always_inline)) {
      if (g < groups) {
        if (first == 0)
          for (int line = 0; line < F::Codes::kLines; ++line)
            __builtin_prefetch(F::codes_of(matrix, panel + 1, g).at(line / 2, line % 2 * kHalf), 0, kToL2);
        Unit::template zero<2 * Turn>(), Unit::template zero<2 * Turn + 1>();
        Unit::template load<4 + Turn>(x[g * stride + first].quads, sizeof *x);
        Unit::template load<6>(staged[g].quads[0], kTileBytes), Unit::template load<7>(staged[g].quads[1], kTileBytes);
        Unit::template dot_int8<2 * Turn, 4 + Turn, 6>(), Unit::template dot_int8<2 * Turn + 1, 4 + Turn, 7>();
        Unit::template store<2 * Turn>(&products[Turn][0][0], 2 * kTileBytes);
        Unit::template store<2 * Turn + 1>(&products[Turn][0][1], 2 * kTileBytes);
      }
      if (g == 0 || g > groups) return;
      const auto block = staged[g - 1].block;
      for (int t = 0; t < kTileHeight; ++t) {
        LT_UNROLL for (int i = 0; i < 2; ++i)
          F::add_product(products[1 - Turn][t][i], x[(g - 1) * stride + first + t], block, i, sums[t][i]);
      }
    };
    for (int64_t g = 0; g <= groups; g += 2) advance.template operator()<0>(g), advance.template operator()<1>(g + 1);
    std::memcpy(out + first * kPanel, sums, sizeof sums);
  }
}

#elif defined(LT_VNNI)

// A strip's sums and products take 24 of the 32 registers.
constexpr int kStripTokens = 6;
// With fewer, there are too few strips to amortize the staging and to prefetch the next panel.
constexpr int64_t kManyIntegerTokens = 96;

// Multiplies a strip of tokens by a staged panel. For each group it also prefetches a line, starting at `ahead`.
template <class F, int Height = kStripTokens>
__attribute__((noinline)) void dot_strip(const StagedGroup<F>* weights, int64_t groups, const typename F::Group* x,
                                         int64_t stride, int64_t height, const uint8_t* ahead, float* out) {
  if constexpr (Height == kStripTokens)  // even parts of so many tokens are at most one shorter
    if (height < Height) return dot_strip<F, Height - 1>(weights, groups, x, stride, height, ahead, out);
  Vec sums[2 * Height] = {};
  for (int64_t g = 0; g < groups; ++g, x += stride) {
    __builtin_prefetch(ahead + 64 * g, 0, kToL2);
    F::template dot_group<Height, true>(weights[g], weights[g].block, x, sums);
  }
  LT_UNROLL for (int i = 0; i < 2 * Height; ++i) store(out + i * kLanes, sums[i]);
}

// Calls `finish(first, count)` whenever `sums` holds a strip, so that its stores overlap with the next strip's products.
template <class F, class Finish>
void multiply_strips(Matrix matrix, int64_t panel, const typename F::Group* x, int64_t tokens, float* sums,
                     const Finish& finish) {
  const StagedGroup<F>* const staged = stage_groups<F>(matrix, panel);
  const int64_t groups = ceil_div(matrix.inputs, F::kGroup);
  const GroupCodes next = F::codes_of(matrix, panel + 1, 0);
  const auto* const next_scales = reinterpret_cast<const uint8_t*>(F::scales_of(matrix, panel + 1));
  const EvenParts<kStripTokens> strips(tokens);
  for (int64_t i = 0; i < strips.count; ++i) {
    const uint8_t* const part = next.first + i % kPlanes * next.plane + i / kPlanes * groups * 64;
    const uint8_t* const ahead = i < F::Codes::kLines ? part : next_scales;
    dot_strip<F>(staged, groups, x + strips.first(i), tokens, strips.height(i), ahead, sums);
    finish(strips.first(i), strips.height(i));
  }
}

#endif

}  // namespace
}  // namespace lt
