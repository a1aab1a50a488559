// The weight formats that are multiplied in integers: int8, and FP4, whose doubled values are whole numbers.
//
// Activations are quantized to int8 in small groups within a token. A group's dot product is exact, and groups are
// summed in order, so the result does not depend on the batch or the thread count.
#pragma once

#include "dot.h"
#include "float_formats.h"

namespace lt {
namespace {

// One group's codes: rows of kPanel quads, in cache lines of 16 quads that are interleaved over the planes.
struct GroupCodes {
  uint8_t* first;
  int64_t plane;

  uint8_t* at(int row, int column) const {
    const int line = 2 * row + column / kHalf;
    return first + line % kPlanes * plane + line / kPlanes * 64 + column % kHalf * 4;
  }
};

struct Int8Codes {
  static constexpr int kGroup = 32, kLines = 16, kOffset = kUnsignedWeights ? 128 : 0;
  static constexpr bool kSmall = false;
  static constexpr float kUnit = 1;

  static void put(GroupCodes group, int column, const uint8_t* codes, int64_t count) {
    for (int k = 0; k < kGroup; ++k) group.at(k / 4, column)[k % 4] = (k < count ? codes[k] : 0) ^ kOffset;
  }
  static int get(GroupCodes group, int column, int k) {
    return static_cast<int8_t>(group.at(k / 4, column)[k % 4] ^ kOffset);
  }
  static LT_INLINE void decode(GroupCodes group, int column, Bits (&quads)[kGroup / 4]) {
    LT_UNROLL for (int q = 0; q < kGroup / 4; ++q) quads[q] = load<Bits>(group.at(q, column));
  }
};

// A row holds two quads: one in the low nibbles of its bytes, and the next in the high nibbles.
struct Fp4Codes {
  static constexpr int kGroup = 16, kLines = 4, kOffset = kUnsignedWeights ? 12 : 0;
  static constexpr bool kSmall = true;
  static constexpr float kUnit = 0.5;
  static constexpr int8_t kTable[16] = {
      kOffset, kOffset + 1, kOffset + 2, kOffset + 3, kOffset + 4, kOffset + 6, kOffset + 8, kOffset + 12,
      kOffset, kOffset - 1, kOffset - 2, kOffset - 3, kOffset - 4, kOffset - 6, kOffset - 8, kOffset - 12,
  };

  static void put(GroupCodes group, int column, const uint8_t* codes, int64_t count) {
    const auto code = [&](int k) { return k < count ? codes[k / 2] >> k % 2 * 4 & 15 : 0; };
    LT_UNROLL for (int i = 0; i < kGroup / 2; ++i)
      group.at(i / 4, column)[i % 4] = code(i / 4 * 8 + i % 4) | code(i / 4 * 8 + 4 + i % 4) << 4;
  }
  static int get(GroupCodes group, int column, int k) {
    return kTable[group.at(k / 8, column)[k % 4] >> (k & 4) & 15] - kOffset;
  }
  static LT_INLINE void decode(GroupCodes group, int column, Bits (&quads)[kGroup / 4]) {
    LT_UNROLL for (int row = 0; row < 2; ++row) {
      const Bits both = load<Bits>(group.at(row, column));
      quads[2 * row] = look_up(kTable, both & 0x0f0f0f0f);
      quads[2 * row + 1] = look_up(kTable, both >> 4 & 0x0f0f0f0f);
    }
  }
};

// Each scale format decodes two vectors at once. The results must still be multiplied by `kRescale`.
struct F16Scales {
  using Stored = uint16_t;
  static constexpr int kBlock = 32;
  static constexpr float kRescale = 1;

  static float value(Stored scale) { return c10::Half(scale, c10::Half::from_bits()); }
  static LT_INLINE void decode(const Stored* from, Vec& first, Vec& second) {
    first = widen(load<Halves>(from));
    second = widen(load<Halves>(from + kLanes));
  }
};

struct E4m3Scales {
  using Stored = uint8_t;
  static constexpr int kBlock = 16;
  static constexpr float kRescale = kFp8Rescale;

  static float value(Stored scale) { return fp8_value(scale); }
  static LT_INLINE void decode(const Stored* from, Vec& first, Vec& second) { decode_fp8(from, first, second); }
};

struct E8m0Scales {
  using Stored = uint8_t;
  static constexpr int kBlock = 32;
  static constexpr float kRescale = 1;

  static float value(Stored scale) { return std::ldexp(1.f, scale - 127); }
  static LT_INLINE void decode(const Stored* from, Vec& first, Vec& second) {
    const Shorts exponents = (load_bytes(from) & 0xff) << 7, least = Shorts{} + 0x40;  // as bf16; 2^-127 is subnormal
    const Shorts bits = exponents > least ? exponents : least;
    Halves halves[2];
    std::memcpy(halves, &bits, sizeof bits);
    first = (Vec)(__builtin_convertvector(halves[0], Bits) << 16);
    second = (Vec)(__builtin_convertvector(halves[1], Bits) << 16);
  }
};

template <class Codes, class Scales>
struct Integer {
  static constexpr int kGroup = Codes::kGroup, kQuads = kGroup / 4, kVectors = kPanel / kLanes;
  static constexpr int64_t kGroupBytes = Codes::kLines / kPlanes * 64;  // in each plane
  static constexpr float kFactor = Codes::kUnit * Scales::kRescale;
  // Tokens multiplied by a group's weights each time they are decoded. Their sums, 8 KiB, stay in L1.
  static constexpr int64_t kTokens = 64;
  // A token's sum is a dependency chain too long for the core to overlap with the next token's. Interleaving four is
  // 30% faster on Zen 3, and up to 10% faster with Ice Lake's VNNI.
  static constexpr int kUnroll = kLanes > 4 ? 4 : 1;
  using Scale = typename Scales::Stored;

  // One quantized group of a token's activations. `correction` cancels the offset that was added to the weights.
  struct Group {
    uint32_t quads[kQuads];
    float scale, correction;
  };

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
    const int code = Codes::get(codes_of(matrix, row / kPanel, k / kGroup), row % kPanel, k % kGroup);
    return code * Codes::kUnit *
           Scales::value(scales_of(matrix, row / kPanel)[k / Scales::kBlock * kPanel + row % kPanel]);
  }

  // Returns [group][token].
  static const Group* prepare(const float* x, int64_t tokens, int64_t inputs) {
    thread_local Scratch<Group> scratch;
    Group* const groups = scratch.reserve(tokens * ceil_div(inputs, kGroup));
    parallel_for(tokens, 8, [=](int64_t t) {
      for (int64_t k = 0; k < inputs; k += kGroup)
        quantize(x + t * inputs + k, inputs - k, groups[k / kGroup * tokens + t]);
    });
    return groups;
  }

  static void multiply(Matrix matrix, int64_t panel, const Group* x, int64_t tokens, ExtraFetch extra, float* sums) {
    if (tokens == 1) {  // its sums can stay in registers
      Vec acc[kVectors] = {};
      if (hints_read_once()) dot_panel<1, kReadOnce>(matrix, panel, x, 1, 1, {}, acc);
      else dot_panel<1, kToL2>(matrix, panel, x, 1, 1, {}, acc);
      std::memcpy(sums, acc, sizeof acc);
      return;
    }
    for (int64_t first = 0; first < tokens; first += kTokens) {
      const int64_t count = std::min(kTokens, tokens - first);
      Vec acc[kTokens * kVectors];
      std::fill_n(acc, count * kVectors, Vec{});
      dot_panel<0, kToL1>(matrix, panel, x + first, tokens, count, std::exchange(extra, {}), acc);
      std::memcpy(sums + first * kPanel, acc, count * kPanel * sizeof(float));
    }
  }

  static void decode(Matrix matrix, int64_t panel, int64_t first, int64_t count, float* square) {
    for (int64_t k = first; k < first + count; k += kGroup, square += kGroup * kPanel) {
      const GroupCodes codes = codes_of(matrix, panel, k / kGroup);
      Vec scales[kVectors];
      LT_UNROLL for (int v = 0; v < kVectors; v += 2)
        Scales::decode(scales_of(matrix, panel) + k / Scales::kBlock * kPanel + v * kLanes, scales[v], scales[v + 1]);
      for (int v = 0; v < kVectors; ++v) {
        Bits quads[kQuads];
        Codes::decode(codes, v * kLanes, quads);
        LT_UNROLL for (int q = 0; q < kQuads; ++q) {
          LT_UNROLL for (int i = 0; i < 4; ++i) {
            const Bits top = quads[q] << (24 - 8 * i);
            const Ints code = kUnsignedWeights ? (Ints)(top >> 24) - Codes::kOffset : (Ints)top >> 24;
            store(square + (4 * q + i) * kPanel + v * kLanes, __builtin_convertvector(code, Vec) * scales[v]);
          }
        }
      }
    }
  }

 private:
  static LT_INLINE void quantize(const float* x, int64_t count, Group& group) {
    Vec values[kGroup / kLanes], top{};
    LT_UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
      const Vec v = values[i] = i * kLanes < count ? load(x + i * kLanes, count - i * kLanes) : Vec{};
      top = max(top, abs(v));
      if constexpr (kPairsSaturate && !Codes::kSmall) {
        // Weights reach 255, so two adjacent activations of the same sign may sum to at most 128.
        typedef uint64_t Neighbours __attribute__((vector_size(4 * kLanes)));
        top = max(top, abs(v + (Vec)((Neighbours)v >> 32)));
      }
    }
    const float limit = std::max(max_lanes(top), 1e-30f), inverse = 127 / limit;
    Vec total{};  // propagates a NaN or an infinity, which the codes would lose
    LT_UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
      const Vec rounded = values[i] * inverse + kRounder;
      store(group.quads + i * kLanes / 4, low_bytes((Bits)rounded));
      total += rounded - kRounder;
    }
    group.scale = limit / 127;
    group.correction = -Codes::kOffset * sum_lanes(total) * group.scale;
  }

  template <int Tokens>
  static LT_INLINE void dot_group(const Bits (&weights)[2][kQuads], const Vec (&scales)[2], const Group* x, Vec* sums) {
    Dot<Codes::kSmall> dots[Tokens][2];
    LT_UNROLL for (int q = 0; q < kQuads; ++q) {
      LT_UNROLL for (int t = 0; t < Tokens; ++t) {
        LT_UNROLL for (int i = 0; i < 2; ++i) {
          dots[t][i].add(weights[i][q], x[t].quads[q] + Bits{});
          if (Tokens > 1) pin_register(dots[t][i].sum);
        }
      }
    }
    LT_UNROLL for (int t = 0; t < Tokens; ++t) {
      LT_UNROLL for (int i = 0; i < 2; ++i) {
        const Vec product = __builtin_convertvector(dots[t][i].total(), Vec);
        Vec& sum = sums[t * kVectors + i];
        sum = fma(fma(product, splat(x[t].scale), splat(x[t].correction)), scales[i], sum);
      }
    }
  }

  // Decodes two vectors of a group's weights into registers, and multiplies every token by them. So a weight is decoded
  // once for up to kTokens tokens, and no tile shape depends on the token count.
  template <int Count, int Locality>
  static LT_INLINE void dot_panel(Matrix matrix, int64_t panel, const Group* x, int64_t stride, int64_t count,
                              ExtraFetch extra, Vec* __restrict sums) {
    GroupCodes codes = codes_of(matrix, panel, 0);
    const Scale* const all_scales = scales_of(matrix, panel);
    const int64_t extra_step = extra.bytes ? round_up(extra.bytes * kGroup / matrix.inputs, 64) : 0;
    for (int64_t k = 0; k < matrix.inputs; k += kGroup, codes.first += kGroupBytes, x += stride) {
      const Scale* block_scales = all_scales + k / Scales::kBlock * kPanel;
      __builtin_prefetch(block_scales + 8 * kPanel, 0, Locality);
      LT_UNROLL for (int line = 0; line < Codes::kLines; ++line)
        __builtin_prefetch(codes.at(line / 2, line % 2 * kHalf) + kBytesAhead, 0, Locality);
      for (int64_t i = 0; i < extra_step; i += 64, extra.data += 64) __builtin_prefetch(extra.data, 0, kToL2);

      LT_UNROLL for (int v = 0; v < kVectors; v += 2) {
        Bits weights[2][kQuads];
        Vec scales[2];
        LT_UNROLL for (int i = 0; i < 2; ++i) Codes::decode(codes, (v + i) * kLanes, weights[i]);
        Scales::decode(block_scales + v * kLanes, scales[0], scales[1]);
        int64_t t = 0;
        if constexpr (!Count && kUnroll > 1)
          for (; t + kUnroll <= count; t += kUnroll)
            dot_group<kUnroll>(weights, scales, x + t, sums + t * kVectors + v);
        for (; t < (Count ? Count : count); ++t) dot_group<1>(weights, scales, x + t, sums + t * kVectors + v);
      }
    }
  }
};

using Int8 = Integer<Int8Codes, F16Scales>;
using Nvfp4 = Integer<Fp4Codes, E4m3Scales>;
using Mxfp4 = Integer<Fp4Codes, E8m0Scales>;

}  // namespace
}  // namespace lt
