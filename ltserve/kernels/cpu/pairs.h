// The matmul of bf16 by bf16 with float32 sums, on AVX-512 BF16 or on AMX. Both multiply pairs of consecutive inputs.
#pragma once

#include "staged.h"

#if defined(LT_AMX)
#include "tiles.h"
#endif

namespace lt {
namespace {

// Weights are staged this many inputs at a time, which is what a tile holds.
constexpr int64_t kStepInputs = 32, kStepLines = kStepInputs / 2;

// Rounds rows to bf16. The result has a "float" for each two inputs, and zeros up to a whole step.
inline Rows<const float> round_rows(Rows<const float> x, int64_t tokens, int64_t inputs) {
  thread_local Scratch<> scratch;
  const int64_t stride = (ceil_div(inputs, kStepInputs) | 1) * kStepLines;  // odd, to spread rows over the cache's sets
  float* const pairs = scratch.reserve(tokens * stride);
  parallel_for(tokens, 8, [=](int64_t t) {
    const auto at = [&](int64_t k) { return k < inputs ? load(x[t] + k, inputs - k) : Vec{}; };
    for (int64_t k = 0; k < inputs; k += kStepInputs)
      store(pairs + t * stride + k / 2, DotLine::round(at(k), at(k + kLanes)));
  });
  return {pairs, stride};
}

#if defined(LT_AMX)

// Multiplies 32 tokens at a time, in four tiles of sums. Each weight is the sum of `Parts` bf16 values, and
// `stage(step, out)` writes a step's as [line][part]. `prefetch(step)` is called once for each step, late.
template <int Parts, class Stage, class Prefetch>
void multiply_tiles(Rows<const float> x, int64_t tokens, int64_t steps, const Stage& stage, const Prefetch& prefetch,
                    float* sums) {
  constexpr int64_t kBlock = 2 * kTileHeight, kRowBytes = kPanel * sizeof(float);
  thread_local Scratch<VecPair> scratch;
  const int64_t kept = tokens > kBlock ? steps : 4;  // weights that are read only once need not leave L1
  VecPair* const staged = scratch.reserve(kept * kStepLines * Parts);
  const auto weights = [&](int64_t step) { return staged + step % kept * kStepLines * Parts; };
  with_tiles([&]<class Unit>(Unit) {
    stage(0, weights(0));
    for (int64_t first = 0; first < tokens; first += kBlock) {
      const int64_t height = std::min(kBlock, tokens - first), upper = std::min(kTileHeight, height);
      const bool tall = height > upper;
      if (first == 0 || height < kBlock) {
        TileConfig config;
        for (const int tile : {0, 1, 4}) config.shape(tile, upper, kTileBytes);
        for (const int tile : {2, 3, 5}) config.shape(tile, height - upper, kTileBytes);
        for (const int tile : {6, 7}) config.shape(tile, kStepLines, kTileBytes);
        Unit::configure(config);
      }
      Unit::template zero<0>(), Unit::template zero<1>();
      if (tall) Unit::template zero<2>(), Unit::template zero<3>();
      for (int64_t step = 0; step < steps; ++step) {
        if (first + kBlock >= tokens) prefetch(step);
        if (first == 0 && step + 1 < steps) stage(step + 1, weights(step + 1));  // a tile's load waits for fresh stores
        Unit::template load<4>(x[first] + step * kStepLines, x.stride * sizeof(float));
        if (tall) Unit::template load<5>(x[first + upper] + step * kStepLines, x.stride * sizeof(float));
        for (int part = 0; part < Parts; ++part) {
          Unit::template load<6>(weights(step)[part].halves, Parts * sizeof(VecPair));
          Unit::template load<7>(weights(step)[part].halves + 1, Parts * sizeof(VecPair));
          Unit::template dot_bf16<0, 4, 6>(), Unit::template dot_bf16<1, 4, 7>();
          if (tall) Unit::template dot_bf16<2, 5, 6>(), Unit::template dot_bf16<3, 5, 7>();
        }
      }
      float *const out = sums + first * kPanel, *const lower = out + upper * kPanel;
      Unit::template store<0>(out, kRowBytes), Unit::template store<1>(out + kHalf, kRowBytes);
      if (tall) Unit::template store<2>(lower, kRowBytes), Unit::template store<3>(lower + kHalf, kRowBytes);
    }
  });
}

// An f16 weight is exactly the sum of two bf16 values: its leading bits, and the rest.
LT_INLINE void split_lines(const F16WeightLine& even, const F16WeightLine& odd, VecPair* parts) {
  Vec values[2][2];
  even.decode(0, values[0][0], values[0][1]);
  odd.decode(0, values[1][0], values[1][1]);
  LT_UNROLL for (int half = 0; half < 2; ++half) {
    const Bits first = (Bits)values[0][half] & 0xffff0000, second = (Bits)values[1][half] & 0xffff0000;
    parts[0].halves[half] = (Vec)(first >> 16 | second);
    parts[1].halves[half] = (Vec)((Bits)(values[0][half] - (Vec)first) >> 16 | (Bits)(values[1][half] - (Vec)second));
  }
}

// Multiplies the rounded `x` by the first `inputs` of a panel. `next` is the panel to prefetch.
template <class Line>
void multiply_on_tiles(Rows<const float> x, int64_t tokens, Panel<Line> panel, Panel<const Line> next, int64_t inputs,
                       float* sums) {
  constexpr int kParts = 2 / Line::kStep;
  const auto stage = [&](int64_t step, VecPair* out) {
    LT_UNROLL for (int64_t i = 0; i < kStepLines; ++i) {
      const int64_t pair = step * kStepLines + i;
      if (2 * pair >= inputs) std::fill_n(out + i * kParts, kParts, VecPair{});
      else if constexpr (kParts == 2) split_lines(panel[2 * pair], panel[2 * pair + 1], out + 2 * i);
      else out[i] = panel[pair].stage(0);
    }
  };
  const auto prefetch = [&](int64_t step) {
    constexpr int64_t kLines = kStepInputs / Line::kStep;
    for (int64_t i = 0; i < kLines; ++i) prefetch_line<Line, kToL2>(&next[step * kLines + i]);
  };
  multiply_tiles<kParts>(x, tokens, ceil_div(inputs, kStepInputs), stage, prefetch, sums);
}

inline Rows<const float> arrange_pairs(Rows<const float> x, int64_t tokens, int64_t inputs) {
  return round_rows(x, tokens, inputs);
}

template <class Stage>
void multiply_pairs(Rows<const float> x, int64_t tokens, int64_t first_step, int64_t steps, const Stage& stage,
                    float* sums) {
  multiply_tiles<1>({x.data + first_step * kStepLines, x.stride}, tokens, steps, stage, [](int64_t) {}, sums);
}

#else

inline Rows<const float> arrange_pairs(Rows<const float> x, int64_t tokens, int64_t inputs) {
  return interleave(round_rows(x, tokens, inputs), tokens, round_up(inputs, kStepInputs) / 2);
}

// Multiplies some steps of `x`, as `arrange_pairs` returned it, by the weights that `stage(step, out)` writes.
template <class Stage>
void multiply_pairs(Rows<const float> x, int64_t tokens, int64_t first_step, int64_t steps, const Stage& stage,
                    float* sums) {
  thread_local Scratch<VecPair> scratch;
  VecPair* const staged = scratch.reserve(steps * kStepLines);
  for (int64_t step = 0; step < steps; ++step) stage(step, staged + step * kStepLines);
  const Strips strips(tokens);
  for (int64_t i = 0; i < strips.count; ++i) {
    const int64_t row = strips.first(i), height = strips.height(i);
    staged_tile<kTileRows>(x[row] + first_step * kStepLines * height, height, StagedPairs<VecPair>{staged},
                           steps * kStepLines, reinterpret_cast<const Bf16DotLine*>(staged), {sums + row * kPanel, kPanel});
  }
}

#endif

}  // namespace
}  // namespace lt
