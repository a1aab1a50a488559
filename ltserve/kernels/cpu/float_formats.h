// The weight formats that are multiplied in floating point: bf16, f16, and FP8 with a scale for each row or block.
//
// Each format has `pack` for a panel, `value` for one element, `prepare` for the activations, `block` for those of the
// block that starts at a token, and `multiply`. For the backward pass, `decode` writes up to kPanel inputs from `k` on
// as [input][output], without the per-output factors.
#pragma once

#include <array>
#include <stdexcept>

#include "panel.h"
#include "staged.h"
#include "threads.h"

#if defined(LT_BF16_DOT)
#include "pairs.h"
#endif

namespace lt {
namespace {

template <class Line>
Panel<Line> panel_of(Matrix matrix, int64_t index) {
  return {reinterpret_cast<Line*>(first_line(matrix, index)), plane_bytes(matrix) / int64_t{sizeof(Line)}, 1};
}

template <class Line>
Rows<const float> arrange(Rows<const float> x, int64_t tokens, int64_t inputs) {
#if defined(LT_AMX)
  return round_rows(x, tokens, inputs);
#elif defined(LT_BF16_DOT)
  if (Line::kStep == 2) x = round_rows(x, tokens, inputs);
#endif
  return tokens >= kManyTokens<Line> ? interleave(x, tokens, ceil_div(inputs, Line::kStep)) : x;
}

// Multiplies `x`, as `arrange` returned it, by `count` inputs of a panel from `start` on, which must begin a round.
template <class Line>
void multiply_lines(Matrix matrix, int64_t index, Rows<const float> x, int64_t tokens, int64_t start, int64_t count,
                    ExtraFetch extra, Rows<float> sums) {
  const int64_t first = start / Line::kStep;
  Panel<Line> panel = panel_of<Line>(matrix, index);
  panel.lines += first / kPlanes;
  // A single pass over a panel is bound by memory bandwidth.
  const auto ahead = [&](bool one_pass) {
    return panel.lines + (one_pass ? kBytesAhead : matrix.panel_bytes() / kPlanes) / sizeof(Line);
  };
#if defined(LT_AMX)  // one token too, or its bits would differ
  const Panel<const Line> next{ahead(tokens <= 2 * kTileHeight), panel.plane, panel.round};
  multiply_on_tiles({x.data + start / 2, x.stride}, tokens, panel, next, count, sums.data);
#else
  const int64_t depth = ceil_div(count, Line::kStep);
  const Line* next = ahead(takes_one_pass(tokens));
  if (tokens >= kManyTokens<Line>) return multiply_staged(x, tokens, first, panel, depth, next, sums);
  multiply<Line>({{x.data + first, x.stride}, panel, depth, {}, sums, next, extra}, tokens);
#endif
}

template <class Line>
LT_INLINE void decode_lines(Panel<Line> panel, int64_t first, int64_t count, float* out) {
  for (int64_t k = 0; k < count; ++k) {
    LT_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      Vec low, high;
      panel[first + k].decode(pair, low, high);
      store(out + k * kPanel + pair * kLanes, low);
      store(out + k * kPanel + pair * kLanes + kHalf, high);
    }
  }
}

inline int64_t columns_of(Matrix matrix, int64_t panel) { return std::min(kPanel, matrix.outputs - panel * kPanel); }

template <class Line>
struct Float {
  using Code = typename Line::Code;
  static constexpr float kFactor = 1;

  static Code& code(Panel<Line> panel, int64_t column, int64_t k) {
    if constexpr (Line::kStep == 2) return panel[k / 2].codes[column][k % 2];
    else return panel[k][column];
  }

  static void pack(const Unpacked& weight, Matrix packed, int64_t index) {
    const auto* rows = reinterpret_cast<const Code*>(weight.codes) + index * kPanel * packed.inputs;
    const auto panel = panel_of<Line>(packed, index);
    for (int64_t k = 0, columns = columns_of(packed, index); k < packed.inputs; ++k)
      for (int64_t column = 0; column < columns; ++column) code(panel, column, k) = rows[column * packed.inputs + k];
  }

  static float value(Matrix matrix, int64_t row, int64_t k) {
    return Line::value(code(panel_of<Line>(matrix, row / kPanel), row % kPanel, k));
  }

  static Rows<const float> prepare(const float* x, int64_t tokens, int64_t inputs) {
    return arrange<Line>({x, inputs}, tokens, inputs);
  }

  static Rows<const float> block(Rows<const float> x, int64_t first, int64_t) { return x.from(first); }

  static void multiply(Matrix matrix, int64_t panel, Rows<const float> x, int64_t tokens, ExtraFetch extra,
                       float* sums, int64_t stride = kPanel) {
    multiply_lines<Line>(matrix, panel, x, tokens, 0, matrix.inputs, extra, {sums, stride});
  }

  static void decode(Matrix matrix, int64_t panel, int64_t k, int64_t count, float* square) {
    const int64_t lines = ceil_div(count, Line::kStep);
    decode_lines(panel_of<Line>(matrix, panel), k / Line::kStep, lines, square);
    // Each word holds two bf16 inputs. Expanding them from the end overwrites only words that were already read.
    for (int64_t i = lines * kPanel - kLanes; Line::kStep == 2 && i >= 0; i -= kLanes) {
      Vec even, odd;
      Bf16Pair{load<Bits>(square + i)}.decode(even, odd);
      store(square + i + i / kPanel * kPanel, even);
      store(square + i + i / kPanel * kPanel + kPanel, odd);
    }
  }
};

#if defined(LT_BF16_DOT)
using Bf16 = Float<Bf16DotLine>;
using Fp8WeightLine = Fp8DotLine;
#else
using Bf16 = Float<Bf16Line>;
using Fp8WeightLine = Fp8Line;
#endif
using F16 = Float<F16WeightLine>;

// Whether a format's sums need no factor, and can be stored with any stride. AMX stores them kPanel apart.
#if defined(LT_AMX)
template <class F>
constexpr bool kWritesInPlace = false;
#else
template <class F>
constexpr bool kWritesInPlace = std::is_same_v<F, Bf16> || std::is_same_v<F, F16>;
#endif

#if defined(LT_AVX2)

// Returns `x` times TinyFp8Line::kRescale, so that the results equal Fp8Line's exactly, or null if that overflows.
inline const float* enlarge(const float* x, int64_t count) {
  thread_local Scratch<> scratch;
  float* const out = scratch.reserve(round_up(count, kLanes));
  Vec peak{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load(x + i, count - i) * TinyFp8Line::kRescale;
    store(out + i, v);
    peak = max(peak, abs(v));
  }
  return max_lanes(peak) < kInfinity ? out : nullptr;
}

// Any library can make a thread flush subnormals to zero, as torch.set_flush_denormal does.
inline bool keeps_subnormals() {
  const volatile float least = std::numeric_limits<float>::denorm_min();
  return least != 0;
}

#endif

struct Fp8 : Float<Fp8WeightLine> {
  using Line = Fp8WeightLine;
  static constexpr float kFactor = kFp8Rescale;

  struct Activations {
    Rows<const float> rows;
    const float* enlarged = nullptr;  // the rows rescaled for TinyFp8Line, or null if it cannot be used
  };

  static Activations prepare(const float* x, int64_t tokens, int64_t inputs) {
#if defined(LT_AVX2)
    // Only on AMD, because Intel CPUs stall on subnormals.
    if (is_amd() && tokens < kManyTokens<Line>) return {{x, inputs}, enlarge(x, tokens * inputs)};
#endif
    return {Float::prepare(x, tokens, inputs)};
  }

  static Activations block(Activations x, int64_t first, int64_t) {
    return {x.rows.from(first), x.enlarged};  // only a single block is ever enlarged
  }

  static void multiply(Matrix matrix, int64_t panel, Activations x, int64_t tokens, ExtraFetch extra, float* sums) {
    multiply_inputs(matrix, panel, x, tokens, 0, matrix.inputs, extra, sums);
  }

  static void multiply_inputs(Matrix matrix, int64_t panel, Activations x, int64_t tokens, int64_t first, int64_t count,
                              ExtraFetch extra, float* sums) {
#if defined(LT_AVX2)
    const Rows<const float> large{x.enlarged, x.rows.stride};
    if (large.data && keeps_subnormals())
      return multiply_lines<TinyFp8Line>(matrix, panel, large, tokens, first, count, extra, {sums, kPanel});
#endif
    multiply_lines<Line>(matrix, panel, x.rows, tokens, first, count, extra, {sums, kPanel});
  }
};

struct Fp8Block : Fp8 {
  static constexpr int64_t kBlock = 128;

  // Stores each run of identical scale rows once, and each output's index into those rows.
  static void pack_scales(const Unpacked& weight, Matrix packed) {
    const int64_t bytes = packed.blocks() * sizeof(float);
    for (int64_t row = 0, kept = 0; row < packed.outputs; ++row) {
      const uint8_t* scales = weight.scales + row * bytes;
      if (row == 0 || std::memcmp(scales, scales - bytes, bytes) != 0) {
        if (kept == packed.scale_rows()) throw std::length_error("a block FP8 weight fuses too many projections");
        std::memcpy(packed.scales<uint8_t>() + kept++ * bytes, scales, bytes);
      }
      packed.words<int32_t>()[row] = kept - 1;
    }
  }

  static float value(Matrix matrix, int64_t row, int64_t k) {
    const float* scales = matrix.scales<float>() + matrix.words<int32_t>()[row] * matrix.blocks();
    return Fp8::value(matrix, row, k) * scales[k / kBlock];
  }

  static void multiply(Matrix matrix, int64_t panel, Activations x, int64_t tokens, ExtraFetch extra, float* sums) {
    thread_local Scratch<> scratch;
    float* const partial = scratch.reserve(tokens * kPanel);
    std::fill_n(sums, tokens * kPanel, 0.f);
    for (int64_t block = 0, blocks = matrix.blocks(); block < blocks; ++block) {
      const auto scales = scales_of(matrix, panel, block);
      const int64_t first = block * kBlock, depth = std::min(kBlock, matrix.inputs - first);
      const ExtraFetch part{extra.data + extra.bytes / blocks * block, extra.bytes / blocks};
      multiply_inputs(matrix, panel, x, tokens, first, depth, part, partial);
      for (int64_t i = 0; i < tokens * kPanel; i += kLanes)
        store(sums + i, fma(load(partial + i), load(&scales[i % kPanel]), load(sums + i)));
    }
  }

  static void decode(Matrix matrix, int64_t panel, int64_t k, int64_t count, float* square) {
    Fp8::decode(matrix, panel, k, count, square);
    const auto scales = scales_of(matrix, panel, k / kBlock);
    for (int64_t i = 0; i < count * kPanel; i += kLanes)
      store(square + i, load(square + i) * load(&scales[i % kPanel]));
  }

 private:
  static LT_INLINE std::array<float, kPanel> scales_of(Matrix matrix, int64_t panel, int64_t block) {
    const int32_t* rows = matrix.words<int32_t>() + panel * kPanel;
    const float* table = matrix.scales<float>() + block;
    std::array<float, kPanel> scales;
    for (int64_t column = 0, blocks = matrix.blocks(); column < kPanel; ++column)
      scales[column] = table[rows[column] * blocks];
    return scales;
  }
};

}  // namespace
}  // namespace lt
