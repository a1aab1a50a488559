// The weight formats that are multiplied in integers: int8, int4, and FP4, whose doubled values are whole numbers.
//
// Activations are quantized to int8 in small groups within a token. A group's dot product is exact, and groups are
// summed in order, so the result does not depend on the batch or the thread count.
#pragma once

#include "integer_codes.h"
#include "integer_staged.h"

namespace lt {
namespace {

template <class CodeFormat, class Scales>
struct Integer {
  using Codes = CodeFormat;
  static constexpr int kGroup = Codes::kGroup, kQuads = kGroup / 4, kVectors = kPanel / kLanes;
  static constexpr int64_t kGroupBytes = Codes::kLines / kPlanes * 64;  // in each plane
  static constexpr float kFactor = Codes::kUnit * Scales::kRescale;
  // Tokens multiplied by a group's weights each time they are decoded. Their sums, 8 KiB, stay in L1.
  static constexpr int64_t kTokens = 64;
  // A token's sum is a dependency chain too long for the core to overlap with the next token's. Interleaving four is
  // 30% faster on Zen 3, and up to 10% faster with Ice Lake's VNNI.
  static constexpr int kUnroll = kLanes > 4 ? 4 : 1;
  static constexpr bool kZeroPoints = std::is_same_v<Scales, ZeroPointScales>;
  using Scale = typename Scales::Stored;

  // One quantized group of a token's activations. `correction` cancels the offset that was added to the weights, or
  // a zero point of 1.
  struct Group {
    uint32_t quads[kQuads];
    float scale, correction;
  };

  // One block's scales and zero points, for two vectors of outputs.
  struct Block {
    Vec scales[2], zero_points[2];

    LT_INLINE void decode(const Scale* from) {
      if constexpr (kZeroPoints) {
        LT_UNROLL for (int i = 0; i < 2; ++i) Scales::decode(from + i * kLanes, scales[i], zero_points[i]);
      } else {
        Scales::decode(from, scales[0], scales[1]);
      }
    }
  };

  // Adds a group's term to the `i`th vector of sums.
  static LT_INLINE void add_product(Ints product, const Group& x, const Block& block, int i, Vec& sum) {
    Vec correction = splat(x.correction);
    if constexpr (kZeroPoints) correction *= block.zero_points[i];
    sum = fma(fma(__builtin_convertvector(product, Vec), splat(x.scale), correction), block.scales[i], sum);
  }

  static LT_INLINE int log2_block(Matrix matrix) {
    return std::countr_zero<uint64_t>(Scales::kBlock ? Scales::kBlock : matrix.geometry().block);
  }
  static GroupCodes codes_of(Matrix matrix, int64_t panel, int64_t group) {
    return {first_line(matrix, panel) + group * kGroupBytes, plane_bytes(matrix)};
  }
  static Scale* scales_of(Matrix matrix, int64_t panel) {
    return matrix.scales<Scale>() + panel * matrix.blocks() * kPanel;
  }

  static void pack(const Unpacked& weight, Matrix packed, int64_t panel) {
    const int64_t bits = packed.geometry().code_bits, row_bytes = ceil_div(packed.inputs * bits, 8);
    const int64_t columns = columns_of(packed, panel), blocks = packed.blocks();
    for (int64_t k = 0; k < packed.inputs; k += kGroup) {
      const GroupCodes group = codes_of(packed, panel, k / kGroup);
      const uint8_t* codes = weight.codes + panel * kPanel * row_bytes + k * bits / 8;
      for (int column = 0; column < columns; ++column)
        Codes::put(group, column, codes + column * row_bytes, packed.inputs - k);
    }
    const Scale* from = reinterpret_cast<const Scale*>(weight.scales) + panel * kPanel * blocks;
    Scale* to = scales_of(packed, panel);
    for (int64_t block = 0; block < blocks; ++block)
      for (int column = 0; column < columns; ++column) to[block * kPanel + column] = from[column * blocks + block];
  }

  static float value(Matrix matrix, int64_t row, int64_t k) {
    int code = Codes::get(codes_of(matrix, row / kPanel, k / kGroup), row % kPanel, k % kGroup);
    const Scale scale = scales_of(matrix, row / kPanel)[(k >> log2_block(matrix)) * kPanel + row % kPanel];
    if constexpr (kZeroPoints) code -= Scales::zero_point(scale);
    return code * Codes::kUnit * Scales::value(scale);
  }

  // Returns [block][group][token], with the inputs in the matrix's `order` if it has one.
  static const Group* prepare(const float* x, int64_t tokens, int64_t inputs, const int32_t* order = nullptr) {
    thread_local Scratch<Group> scratch;
    Group* const all = scratch.reserve(tokens * ceil_div(inputs, kGroup));
    const TokenBlocks blocks(tokens);
    parallel_for(tokens, 8, [=](int64_t t) {
      const int64_t block = blocks.holding(t), first = blocks.first(block), height = blocks.height(block);
      Group* const groups = all + first * ceil_div(inputs, kGroup) + (t - first);
      const float* row = x + t * inputs;
      if (kZeroPoints && order) {
        thread_local Scratch<> space;
        float* const ordered = space.reserve(inputs);
        for (int64_t k = 0; k < inputs; ++k) ordered[k] = row[order[k]];
        row = ordered;
      }
      for (int64_t k = 0; k < inputs; k += kLanes * kGroup) quantize(row + k, inputs - k, groups + k / kGroup * height, height);
    });
    return all;
  }

  static const Group* block(const Group* x, int64_t first, int64_t inputs) { return x + first * ceil_div(inputs, kGroup); }

  static void multiply(Matrix matrix, int64_t panel, const Group* x, int64_t tokens, ExtraFetch extra, float* sums) {
    if (tokens == 1) {  // its sums can stay in registers
      Vec acc[kVectors] = {};
      if (hints_read_once()) dot_panel<false, 1, kReadOnce>(matrix, panel, x, 1, 1, {}, acc);
      else dot_panel<false, 1, kToL2>(matrix, panel, x, 1, 1, {}, acc);
      std::memcpy(sums, acc, sizeof acc);
      return;
    }
    int64_t first = 0;
#if defined(LT_AMX)
    if (tokens >= 2 * kTileHeight) {
      first = tokens / kTileHeight * kTileHeight;
      with_tiles([&]<class Unit>(Unit) { dot_tiles<Unit, Integer>(matrix, panel, x, tokens, first, sums); });
    }
#endif
    for (; first < tokens; first += kTokens) {
      const int64_t count = std::min(kTokens, tokens - first);
      Vec acc[kTokens * kVectors];
      std::fill_n(acc, count * kVectors, Vec{});
      dot_many(matrix, panel, x + first, tokens, count, std::exchange(extra, {}), acc);
      std::memcpy(sums + first * kPanel, acc, count * kPanel * sizeof(float));
    }
  }

  static void decode(Matrix matrix, int64_t panel, int64_t first, int64_t count, float* square) {
    for (int64_t k = first; k < first + count; k += kGroup, square += kGroup * kPanel) {
      const GroupCodes codes = codes_of(matrix, panel, k / kGroup);
      Block blocks[kVectors / 2];
      LT_UNROLL for (int v = 0; v < kVectors; v += 2)
        blocks[v / 2].decode(scales_of(matrix, panel) + (k >> log2_block(matrix)) * kPanel + v * kLanes);
      for (int v = 0; v < kVectors; ++v) {
        Bits quads[kQuads];
        Codes::decode(codes, v * kLanes, quads);
        LT_UNROLL for (int q = 0; q < kQuads; ++q) {
          LT_UNROLL for (int i = 0; i < 4; ++i) {
            const Bits top = quads[q] << (24 - 8 * i);
            const Ints code = kUnsignedWeights ? (Ints)(top >> 24) - Codes::kOffset : (Ints)top >> 24;
            Vec element = __builtin_convertvector(code, Vec);
            if constexpr (kZeroPoints) element -= blocks[v / 2].zero_points[v % 2];
            store(square + (4 * q + i) * kPanel + v * kLanes, element * blocks[v / 2].scales[v % 2]);
          }
        }
      }
    }
  }

  // Multiplies a tile of tokens by two vectors of one group's weights, and adds the results to their sums.
  template <int Tokens, bool Pinned, class Weights>
  static LT_INLINE void dot_group(Weights& weights, const Block& block, const Group* x, Vec* sums) {
    Dot<Codes::kSmall> dots[Tokens][2];
    if constexpr (std::is_same_v<Weights, InPlace>) force_reload(weights.codes.first);
    if constexpr (std::is_same_v<Weights, InPlace> || (Pinned && Tokens < kUnroll)) force_reload(x);
    LT_UNROLL for (int q = 0; q < kQuads; ++q) {
      const Bits both[2] = {weights.at(0, q), weights.at(1, q)};
      LT_UNROLL for (int t = 0; t < Tokens; ++t) {
        LT_UNROLL for (int i = 0; i < 2; ++i) {
          dots[t][i].add(both[i], x[t].quads[q] + Bits{});
          if (Pinned) pin_register(dots[t][i].sum);
        }
      }
    }
    LT_UNROLL for (int t = 0; t < Tokens; ++t) {
      LT_UNROLL for (int i = 0; i < 2; ++i) add_product(dots[t][i].total(), x[t], block, i, sums[t * kVectors + i]);
    }
  }

 private:
  // Quantizes up to kLanes groups, `stride` apart. Their maxima and sums are then one vector each.
  static LT_INLINE void quantize(const float* x, int64_t count, Group* groups, int64_t stride) {
    const int64_t present = std::min<int64_t>(kLanes, ceil_div(count, kGroup));
    alignas(64) float padded[kLanes * kGroup], inverses[kLanes], scales[kLanes], corrections[kLanes];
    if (count < present * kGroup) {
      std::fill(std::copy_n(x, count, padded), padded + present * kGroup, 0.f);
      x = padded;
    }
    Vec each[kLanes];
    LT_UNROLL for (int g = 0; g < kLanes; ++g) {
      each[g] = Vec{};
      LT_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Vec v = g < present ? load(x + g * kGroup + i) : Vec{};
        each[g] = max(each[g], abs(v));
        if constexpr (kPairsSaturate && !Codes::kSmall) {
          // Weights reach 255, so two adjacent activations of the same sign may sum to at most 128.
          typedef uint64_t Neighbours __attribute__((vector_size(4 * kLanes)));
          each[g] = max(each[g], abs(v + (Vec)((Neighbours)v >> 32)));
        }
      }
    }
    const Vec limits = max(splat(1e-30f), fold_each(each, [](Vec a, Vec b) { return max(a, b); }));
    store(inverses, 127 / limits);
    LT_UNROLL for (int g = 0; g < kLanes; ++g) {
      each[g] = Vec{};  // the sum propagates a NaN or an infinity, which the codes would lose
      if (g >= present) continue;
      LT_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Vec rounded = load(x + g * kGroup + i) * inverses[g] + kRounder;
        store(groups[g * stride].quads + i / 4, low_bytes((Bits)rounded));
        each[g] += rounded - kRounder;
      }
    }
    const Vec totals = fold_each(each, [](Vec a, Vec b) { return a + b; });
    store(scales, limits / 127);
    store(corrections, -float(kZeroPoints ? 1 : Codes::kOffset) * totals * (limits / 127));
    for (int g = 0; g < present; ++g) groups[g * stride].scale = scales[g], groups[g * stride].correction = corrections[g];
  }

  // Two vectors of a group's weights, in registers.
  struct Decoded {
    Bits quads[2][kQuads];

    LT_INLINE Decoded(GroupCodes codes, int column) {
      LT_UNROLL for (int i = 0; i < 2; ++i) Codes::decode(codes, column + i * kLanes, quads[i]);
    }
    LT_INLINE Bits at(int i, int q) const { return quads[i][q]; }
  };

  // Sixteen registers cannot hold int8's. They need no decoding, so each tile of tokens reads them again from L1.
  struct InPlace {
    GroupCodes codes;
    int column;

    LT_INLINE Bits at(int i, int q) const { return load<Bits>(codes.at(q, column + i * kLanes)); }
  };

  // Emits no instruction, but keeps gcc from copying what it has loaded through `pointer` to the stack, for reuse.
  template <class T>
  static LT_INLINE void force_reload(T*& pointer) {
    if constexpr (kRegisters == 16) asm volatile("" : "+r"(pointer));
  }

  // Decodes two vectors of a group's weights, and multiplies every token by them: in tiles of kUnroll tokens if there
  // are `Many`, and then the `Rest` together. So a weight is decoded once for up to kTokens tokens.
  template <bool Many, int Rest, int Locality>
  static LT_INLINE void dot_panel(Matrix matrix, int64_t panel, const Group* x, int64_t stride, int64_t count,
                                  ExtraFetch extra, Vec* __restrict sums) {
    constexpr bool kInterleaves = Many && kUnroll > 1;
    constexpr bool kInPlace = kInterleaves && kRegisters == 16 && std::is_same_v<Codes, Int8Codes>;
    GroupCodes codes = codes_of(matrix, panel, 0);
    const Scale* const all_scales = scales_of(matrix, panel);
    const int64_t extra_step = extra.bytes ? round_up(extra.bytes * kGroup / matrix.inputs, 64) : 0;
    const int shift = log2_block(matrix);
    Block blocks[kVectors / 2] = {};
    for (int64_t k = 0; k < matrix.inputs; k += kGroup, codes.first += kGroupBytes, x += stride) {
      const Scale* block_scales = all_scales + (k >> shift) * kPanel;
      // Scales with zero points cost a quarter as much to decode as a group's codes, so they are kept for their block.
      const bool new_block = !kZeroPoints || k >> shift << shift == k;
      LT_UNROLL for (size_t i = 0; i < kPanel * sizeof(Scale); i += 64)
        __builtin_prefetch(reinterpret_cast<const uint8_t*>(block_scales + kScalesAhead * kPanel) + i, 0, Locality);
      LT_UNROLL for (int line = 0; line < Codes::kLines; ++line)
        __builtin_prefetch(codes.at(line / 2, line % 2 * kHalf) + kBytesAhead, 0, Locality);
      for (int64_t i = 0; i < extra_step; i += 64, extra.data += 64) __builtin_prefetch(extra.data, 0, kToL2);

      LT_UNROLL for (int v = 0; v < kVectors; v += 2) {
        std::conditional_t<kInPlace, InPlace, Decoded> weights{codes, v * kLanes};
        Block& block = blocks[v / 2];
        if (new_block) block.decode(block_scales + v * kLanes);
        int64_t t = 0;
        for (; Many && t + Rest < count; t += kUnroll)
          dot_group<kUnroll, kInterleaves>(weights, block, x + t, sums + t * kVectors + v);
        if constexpr (Rest > 0) dot_group<Rest, kInterleaves>(weights, block, x + t, sums + t * kVectors + v);
      }
    }
  }

  template <int Rest = kUnroll - 1>
  static void dot_many(Matrix matrix, int64_t panel, const Group* x, int64_t stride, int64_t count, ExtraFetch extra,
                       Vec* sums) {
    if constexpr (Rest > 0)
      if (count % kUnroll < Rest) return dot_many<Rest - 1>(matrix, panel, x, stride, count, extra, sums);
    dot_panel<true, Rest, kToL1>(matrix, panel, x, stride, count, extra, sums);
  }
};

using Int8 = Integer<Int8Codes, F16Scales>;
using Int4 = Integer<Int4Codes, ZeroPointScales>;
using Nvfp4 = Integer<Fp4Codes, E4m3Scales>;
using Mxfp4 = Integer<Fp4Codes, E8m0Scales>;

}  // namespace
}  // namespace lt
