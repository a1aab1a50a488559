// The vector type that every kernel is written over. Arithmetic, comparisons and `?:` come from the compilers' vector
// extension; only what that lacks is written for each instruction set. The build turns off contraction, so a
// multiply and an add are fused exactly where `fma` says so.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(LT_AVX2) || defined(LT_AVX512)
#include <immintrin.h>
#elif defined(LT_NEON)
#include <arm_neon.h>
#endif

#define LT_INLINE inline __attribute__((always_inline))
#define LT_UNROLL _Pragma("GCC unroll 16")

namespace lt {
namespace {

#if defined(LT_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LT_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(LT_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));  // two per lane
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class V = Vec>
LT_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
LT_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

LT_INLINE Vec splat(float x) { return x - Vec{}; }

#if defined(LT_AVX512)

LT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LT_INLINE Vec widen(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
LT_INLINE Halves narrow(Vec v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
LT_INLINE Shorts load_bytes(const void* from) { return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from)); }

#elif defined(LT_AVX2)

LT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LT_INLINE Vec widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
LT_INLINE Halves narrow(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
LT_INLINE Shorts load_bytes(const void* from) { return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from)); }

#elif defined(LT_NEON)

LT_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
LT_INLINE Vec widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
LT_INLINE Halves narrow(Vec v) { return (Halves)vcvt_f16_f32(v); }
LT_INLINE Shorts load_bytes(const void* from) { return vmovl_s8(load<int8x8_t>(from)); }

#else

// Loads two bytes for each lane, sign-extended.
LT_INLINE Shorts load_bytes(const void* from) {
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(from), Shorts);
}

LT_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

LT_INLINE Vec widen(Halves h) {
  const Bits bits = __builtin_convertvector(h, Bits), magnitude = (bits & 0x7fff) << 13;
  // No float32 here is subnormal, since a thread may be set to read those as zero.
  const Vec subnormal = __builtin_convertvector((Ints)magnitude, Vec) * 0x1p-37f;
  const Bits finite = magnitude < 0x400u << 13 ? (Bits)subnormal : magnitude + (112 << 23);
  return (Vec)((bits & 0x8000) << 16 | (magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000 : finite));
}

LT_INLINE Halves narrow(Vec v) {
  Halves h{};
  for (int i = 0; i < kLanes; ++i) h[i] = c10::Half(v[i]).x;
  return h;
}

#endif

// Emits no instruction, but forces `v` into a register here. Otherwise gcc reorders an unrolled tile until it spills.
template <class V>
LT_INLINE void pin_register([[maybe_unused]] V& v) {
#if defined(__x86_64__) && !defined(LT_EMULATED)
  asm volatile("" : "+v"(v));
#endif
}

// Loads at most `count` lanes and sets the rest to `fill`, so a row's tail gets the same arithmetic as its body.
LT_INLINE Vec load(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) [[likely]] return load(from);
  Vec v = splat(fill);
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

LT_INLINE void store(float* to, Vec v, int64_t count) {
  if (count >= kLanes) [[likely]] return store(to, v);
  std::memcpy(to, &v, count * sizeof(float));
}

// Ignores a NaN in `b`.
LT_INLINE Vec max(Vec a, Vec b) {
#if defined(LT_AVX512)  // gcc would compare and blend
  return _mm512_max_ps(b, a);
#else
  return b > a ? b : a;
#endif
}

LT_INLINE Vec abs(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }

LT_INLINE Bytes low_bytes(Bits bits) {
#if defined(LT_AVX2)  // gcc would move the lanes one by one
  const __m256i fours = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0c080400));
  const __m128i eight = _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
  return load<Bytes>(&eight);
#elif defined(LT_AVX512)  // gcc would not use the narrowing move
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)bits);
#else
  return __builtin_convertvector(bits, Bytes);
#endif
}

// Interleaves the lanes of `a` and `b`, from `First` on. Both gcc and clang compile this to shuffles.
template <int First, int... Lane>
LT_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return Vec{(Lane % 2 ? b[First + Lane / 2] : a[First + Lane / 2])...};
}

LT_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  LT_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    LT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kEach);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEach);
    }
    LT_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result combines all the lanes of `rows[i]`, at a fraction of the cost of folding each row alone.
template <class Op>
LT_INLINE Vec fold_each(Vec (&rows)[kLanes], Op op) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  LT_UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    LT_UNROLL for (int i = 0; i < count; ++i)
      rows[i] = op(zip<0>(rows[i], rows[i + count], kEach), zip<kLanes / 2>(rows[i], rows[i + count], kEach));
  }
  return rows[0];
}

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Folds the upper half of the lanes onto the lower until one is left.
template <class Op>
LT_INLINE float fold(Vec v, Op op) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &v, sizeof v);
  LT_UNROLL for (int count = kLanes / 8; count > 0; count /= 2) {
    LT_UNROLL for (int i = 0; i < count; ++i) parts[i] = op(parts[i], parts[i + count]);
  }
  return op(op(parts[0][0], parts[0][2]), op(parts[0][1], parts[0][3]));
}

LT_INLINE float sum_lanes(Vec v) { return fold(v, [](auto a, auto b) { return a + b; }); }
LT_INLINE float max_lanes(Vec v) { return fold(v, [](auto a, auto b) { return b > a ? b : a; }); }

// Within two units in the last place. Exactly 0 below -87, where it would turn subnormal; NaN stays NaN.
LT_INLINE Vec exp(Vec x) {
  const Vec capped = x > 88.f ? splat(88) : x;
  const Vec rounded = fma(capped, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  // ln 2 comes in two parts, the first so short that its product with n is exact.
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), capped));
  Vec series = splat(1.f / 5040);
  LT_UNROLL for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = fma(series, r, splat(term));
  return x < -87.f ? Vec{} : series * (Vec)(((Bits)rounded + 127) << 23);
}

// Also gives NaN for an infinity, which would otherwise hide an overflow.
LT_INLINE Vec tanh(Vec x) { return 1 - 2 / (exp(x + x) + 1) + x * 0; }

LT_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

// For rows that lie too far apart for the CPU to prefetch them itself.
LT_INLINE void prefetch_floats(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(from + i);
}

inline float largest(const float* values, int64_t count) {
  Vec best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) best = max(best, load(values + i, count - i, -kInfinity));
  return max_lanes(best);
}

}  // namespace
}  // namespace lt
