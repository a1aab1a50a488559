// Integer dot products. A lane holds a quad: four consecutive inputs of one output column, a byte each.
#pragma once

#include "vec.h"

namespace lt {
namespace {

#if defined(LT_AVX2) || defined(LT_AVX512)
constexpr bool kUnsignedWeights = true;  // x86 multiplies unsigned by signed, so weights carry an offset
#else
constexpr bool kUnsignedWeights = false;
#endif

// Without VNNI, adjacent products are first summed in 16 bits, which can saturate.
#if (defined(LT_AVX2) || defined(LT_AVX512)) && !defined(LT_VNNI)
constexpr bool kPairsSaturate = true;
#else
constexpr bool kPairsSaturate = false;
#endif

// `look_up` maps each byte, which is below 16, through `table`.
#if defined(LT_AVX512)

LT_INLINE Bits look_up(const int8_t* table, Bits indices) {
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
}
LT_INLINE Shorts pair_sums(Bits weights, Bits x) { return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x); }
LT_INLINE Ints lane_sums(Shorts pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

#elif defined(LT_AVX2)

LT_INLINE Bits look_up(const int8_t* table, Bits indices) {
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
}
LT_INLINE Shorts pair_sums(Bits weights, Bits x) { return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x); }
LT_INLINE Ints lane_sums(Shorts pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

#elif defined(LT_NEON)

LT_INLINE Bits look_up(const int8_t* table, Bits indices) {
  return (Bits)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

#else

LT_INLINE Bits look_up(const int8_t* table, Bits indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Bits>(bytes);
}
// Activations stop at 127, so two products fit.
LT_INLINE Shorts pair_sums(Bits weights, Bits x) {
  const Shorts w = (Shorts)weights, a = (Shorts)x;
  return (w >> 8) * (a >> 8) + (w << 8 >> 8) * (a << 8 >> 8);
}
LT_INLINE Ints lane_sums(Shorts pairs) { return ((Ints)pairs >> 16) + ((Ints)pairs << 16 >> 16); }

#endif

// Loads three bytes into the top of each lane, and leaves junk below them. It reads up to kLanes bytes before `from`,
// and none past the last triple.
LT_INLINE Bits load_triples(const void* from) {
  const uint8_t* const bytes = static_cast<const uint8_t*>(from);
  [[maybe_unused]] static constexpr int8_t kSpread[16] = {4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11, 12, 13, 13, 14, 15};
#if defined(LT_AVX512)  // a byte shuffle stays within 128 bits, so each four lanes get their three words first
  const Bits words = {4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11, 12, 13, 13, 14, 15};
  return (Bits)_mm512_shuffle_epi8(_mm512_permutexvar_epi32((__m512i)words, load<__m512i>(bytes - kLanes)),
                                   _mm512_broadcast_i32x4(load<__m128i>(kSpread)));
#elif defined(LT_AVX2)
  const Bits words = {2, 2, 3, 4, 5, 5, 6, 7};
  return (Bits)_mm256_shuffle_epi8(_mm256_permutevar8x32_epi32(load<__m256i>(bytes - kLanes), (__m256i)words),
                                   _mm256_broadcastsi128_si256(load<__m128i>(kSpread)));
#elif defined(LT_NEON)
  return (Bits)vqtbl1q_u8(vld1q_u8(bytes - kLanes), load<uint8x16_t>(kSpread));
#else
  const auto lane = [=](int i) { return load<uint32_t>(bytes + 3 * i - 1); };
  return Bits{lane(0), lane(1), lane(2), lane(3)};
#endif
}

// Accumulates each lane's dot product over a group's quads. Integer sums are exact, so their order does not matter. If
// the weights are `Small`, the whole sum fits in 16 bits, and is widened only once.
template <bool Small>
struct Dot {
  Ints sum{};

#if defined(LT_VNNI)
  LT_INLINE void add(Bits weights, Bits x) {
    sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
  }
  LT_INLINE Ints total() const { return sum; }
#elif defined(LT_NEON)
  LT_INLINE void add(Bits weights, Bits x) { sum = vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)x); }
  LT_INLINE Ints total() const { return sum; }
#else
  LT_INLINE void add(Bits weights, Bits x) {
    const Shorts pairs = pair_sums(weights, x);
    sum = Small ? (Ints)((Shorts)sum + pairs) : sum + lane_sums(pairs);
  }
  LT_INLINE Ints total() const { return Small ? lane_sums((Shorts)sum) : sum; }
#endif
};

}  // namespace
}  // namespace lt
