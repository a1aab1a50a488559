// The matmul for many tokens. Both operands are first copied into the order that the tiles read, and narrow weights are
// decoded once. That is a tenth faster for bf16 and a third for FP8, and each output's chain of FMAs is unchanged.
#pragma once

#include <type_traits>

#include "panel.h"
#include "threads.h"

namespace lt {
namespace {

// From this many tokens, there are enough passes to amortize the staging and to prefetch each plane of the next panel.
// 16-bit weights have little decoding to save, so they need more, except on Skylake, where 64-row experts gain 8%.
#if defined(LT_AVX512) && !defined(LT_VNNI)
constexpr int64_t kManySixteenBitTokens = 32;
#else
constexpr int64_t kManySixteenBitTokens = 96;
#endif
template <class Line>
constexpr bool kCheapToDecode = std::is_same_v<Line, Bf16Line> || std::is_base_of_v<F16Line, Line>;
template <class Line>
constexpr int64_t kManyTokens = kCheapToDecode<Line> ? kManySixteenBitTokens : 4 * kTileRows / kPairs;
#if defined(LT_BF16_DOT)
template <>
constexpr int64_t kManyTokens<Bf16DotLine> = std::numeric_limits<int64_t>::max();  // it needs no decoding at all
#endif
static_assert(2 * kManySixteenBitTokens <= kBlockTokens, "either all of a batch's blocks are staged, or none");

template <int Height>
void interleave_strip(Rows<const float> x, int64_t height, int64_t depth, float* __restrict out) {
  if constexpr (Height > 1)
    if (height < Height) return interleave_strip<Height - 1>(x, height, depth, out);
  for (int64_t k = 0; k < depth; ++k) {
    LT_UNROLL for (int r = 0; r < Height; ++r) out[k * Height + r] = x[r][k];
  }
}

// Transposes each strip of rows to [depth][row], at the offset where its first row would have started.
inline Rows<const float> interleave(Rows<const float> x, int64_t tokens, int64_t depth) {
  thread_local Scratch<> scratch;
  float* const out = scratch.reserve(tokens * depth);
  constexpr int64_t kMostStrips = ceil_div(kBlockTokens, kTileRows);
  const TokenBlocks blocks(tokens);
  parallel_for(blocks.count * kMostStrips, [=](int64_t task) {
    const int64_t block = task % blocks.count, i = task / blocks.count;
    const Strips strips(blocks.height(block));
    const int64_t first = blocks.first(block) + strips.first(i);
    if (i < strips.count) interleave_strip<kTileRows>(x.from(first), strips.height(i), depth, out + first * depth);
  });
  return {out, depth};
}

// Reads the pairs that an earlier tile has staged.
template <class Staged>
struct StagedPairs {
  Staged* pairs;

  LT_INLINE Staged operator[](int i) const { return pairs[i]; }
  LT_INLINE void next_round() { pairs += kPlanes; }
};

// Reads a panel's pairs, and stages them on the way. A loop that only staged them would leave the FMA units idle.
template <class Line, class Staged>
struct PairsToStage {
  Panel<Line> panel;
  int pair;
  Staged* pairs;

  LT_INLINE Staged operator[](int i) const {
    const Staged staged = panel.lines[i * panel.plane].stage(pair);
    pairs[i] = staged;
    return staged;
  }
  LT_INLINE void next_round() { panel.lines += panel.round, pairs += kPlanes; }
};

template <int Height, class Line, class Pairs>
__attribute__((noinline)) void staged_tile(const float* x, int64_t height, Pairs pairs, int64_t depth, const Line* ahead,
                                           Rows<float> out) {
  if constexpr (Height > 1)
    if (height < Height) return staged_tile<Height - 1>(x, height, pairs, depth, ahead, out);
  Vec sums[Height][2] = {};
  const auto add = [&](int i) __attribute__((always_inline)) {
    Vec low, high;
    pairs[i].decode(low, high);
    LT_UNROLL for (int r = 0; r < Height; ++r) accumulate<Line>(x[i * Height + r], low, high, sums[r]);
  };
  for (; depth >= kPlanes; depth -= kPlanes, pairs.next_round(), x += kPlanes * Height) {
    prefetch_line<Line, kToL2>(ahead++);
    LT_UNROLL for (int i = 0; i < kPlanes; ++i) add(i);
  }
  for (int i = 0; i < depth; ++i) add(i);
  LT_UNROLL for (int r = 0; r < Height; ++r) {
    store(out[r], sums[r][0]);
    store(out[r] + kHalf, sums[r][1]);
  }
}

// Multiplies the columns of the interleaved `x`, from `first` on, by `panel`.
template <class Line>
void multiply_staged(Rows<const float> x, int64_t tokens, int64_t first, Panel<Line> panel, int64_t depth,
                     const Line* next, Rows<float> out) {
  using Staged = decltype(panel[0].stage(0));
  thread_local Scratch<Staged> scratch;
  Staged* const staged = scratch.reserve(depth);
  const Strips strips(tokens);
  for (int pair = 0, pass = 0; pair < kPairs; ++pair) {
    const auto multiply_strip = [&](int64_t i, auto pairs) {
      const int64_t row = strips.first(i), height = strips.height(i);
      staged_tile<kTileRows>(x[row] + first * height, height, pairs, depth, next + pass++ % kPlanes * panel.plane,
                             {out[row] + pair * kLanes, out.stride});
    };
    int64_t i = 0;
    if constexpr (kCheapToDecode<Line>) {
      multiply_strip(i++, PairsToStage<Line, Staged>{panel, pair, staged});
    } else {  // a tile that decodes FP8 is up to 4% slower on Zen 3
      for (int64_t k = 0; k < depth; ++k) staged[k] = panel[k].stage(pair);
    }
    for (; i < strips.count; ++i) multiply_strip(i, StagedPairs<Staged>{staged});
  }
}

}  // namespace
}  // namespace lt
