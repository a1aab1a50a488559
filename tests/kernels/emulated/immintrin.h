// Stands in for the compiler's header, so that the AVX-512 variants run on any CPU through SIMDe.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <torch/headeronly/util/Half.h>

#include <bit>
#include <cmath>

// What Debian's SIMDe lacks, from the descriptions in Intel's manual.
typedef uint16_t EmulatedPairs __attribute__((vector_size(64)));
typedef uint16_t EmulatedHalves __attribute__((vector_size(32)));

#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_fmadd_ps
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

#undef _mm512_cvtph_ps
inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 out;
  for (int i = 0; i < 16; ++i) out[i] = c10::Half(((EmulatedHalves)halves)[i], c10::Half::from_bits());
  return out;
}

#define _mm512_cvtps_ph(values, rounding) emulated_cvtps_ph(values)
inline __m256i emulated_cvtps_ph(__m512 values) {
  EmulatedHalves out;
  for (int i = 0; i < 16; ++i) out[i] = c10::Half(values[i]).x;
  return (__m256i)out;
}

#undef _mm512_cvtepi32_epi8
inline __m128i _mm512_cvtepi32_epi8(__m512i words) {
  typedef int32_t Words __attribute__((vector_size(64)));
  typedef int8_t Narrow __attribute__((vector_size(16)));
  return (__m128i)__builtin_convertvector((Words)words, Narrow);
}

#undef _mm512_dpbusd_epi32
inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  typedef int32_t Sums __attribute__((vector_size(64)));
  typedef uint8_t Unsigned __attribute__((vector_size(64)));
  typedef int8_t Signed __attribute__((vector_size(64)));
  Sums out = (Sums)sums;
  for (int i = 0; i < 64; ++i) out[i / 4] += ((Unsigned)a)[i] * ((Signed)b)[i];
  return (__m512i)out;
}

#undef _mm512_dpbf16_ps
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto value = [](uint32_t bits) { return bits & 0x7f80 ? std::bit_cast<float>(bits << 16) : 0.f; };
  for (int i = 31; i >= 0; --i) sums[i / 2] = std::fma(value(((EmulatedPairs)a)[i]), value(((EmulatedPairs)b)[i]), sums[i / 2]);
  return sums;
}

#undef _mm512_cvtne2ps_pbh
inline __m512bh _mm512_cvtne2ps_pbh(__m512 second, __m512 first) {
  EmulatedPairs out;
  for (int i = 0; i < 32; ++i) {
    const float value = i < 16 ? first[i] : second[i - 16];
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    out[i] = (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return (__m512bh)out;
}
