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

#if defined(LT_AVX2) || defined(LT_AVX512)
#include <immintrin.h>
#endif

#define LT_INLINE inline __attribute__((always_inline))
#define LT_UNROLL _Pragma("GCC unroll 16")

namespace lt {
namespace {

#if defined(LT_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LT_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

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

#elif defined(LT_AVX2)

LT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LT_INLINE Vec widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
LT_INLINE Halves narrow(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

#else

LT_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

LT_INLINE Vec widen(Halves h) {
  const Bits bits = __builtin_convertvector(h, Bits), magnitude = (bits & 0x7fff) << 13;
  const Bits finite = (Bits)((Vec)magnitude * 0x1p112f);  // moves the exponent's bias, subnormals included
  return (Vec)((bits & 0x8000) << 16 | (magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000 : finite));
}

LT_INLINE Halves narrow(Vec v) {
  Halves h{};
  for (int i = 0; i < kLanes; ++i) h[i] = c10::Half(v[i]).x;
  return h;
}

#endif

// Emits nothing, but makes the compiler finish `v` here. Left free, gcc reorders an unrolled tile until it spills.
LT_INLINE void settle([[maybe_unused]] Vec& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#endif
}

// The first `count` lanes at most, the rest `fill`. A row's tail takes the same arithmetic as its body.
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

LT_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }  // passes over a NaN in `b`

LT_INLINE float sum_lanes(Vec v) {
  LT_UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    LT_UNROLL for (int i = 0; i < width; ++i) v[i] += v[i + width];
  }
  return v[0];
}

LT_INLINE float max_lanes(Vec v) {
  float largest = v[0];
  LT_UNROLL for (int i = 1; i < kLanes; ++i) largest = std::max(largest, v[i]);
  return largest;
}

// Within two units in the last place. Exactly 0 below -87, where it would turn subnormal; NaN stays NaN.
LT_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec capped = x > 88.f ? splat(88) : x;
  const Vec rounded = fma(capped, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  // ln 2 comes in two parts, the first so short that its product with n is exact.
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), capped));
  Vec series = splat(1.f / 5040);
  LT_UNROLL for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = fma(series, r, splat(term));
  return x < -87.f ? Vec{} : series * (Vec)(((Bits)rounded + 127) << 23);
}

inline float largest(const float* values, int64_t count) {
  Vec best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) best = max(best, load(values + i, count - i, -kInfinity));
  return max_lanes(best);
}

}  // namespace
}  // namespace lt
