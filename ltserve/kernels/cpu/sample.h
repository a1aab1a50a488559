// Log-softmax and sampling over rows of logits. Nothing is sorted: sorting a vocabulary would take as long as the rest
// of a decode step.
#pragma once

#include <bit>

#include "kernels.h"
#include "scratch.h"
#include "threads.h"
#include "vec.h"

namespace lt {
namespace {

// Sums run in floats over this many values, and in a double over the chunks.
constexpr int64_t kChunk = 256;

// The sum of `term` over whole vectors of `values`, whose tail is padded with `fill`.
template <class Term>
LT_INLINE double sum_of(const float* values, int64_t count, float fill, Term term) {
  double total = 0;
  for (int64_t first = 0; first < count; first += kChunk) {
    Vec sum{};
    for (int64_t i = first; i < std::min(count, first + kChunk); i += kLanes)
      sum += term(load(values + i, count - i, fill));
    total += sum_lanes(sum);
  }
  return total;
}

void log_softmax(const float* logits, int64_t rows, int64_t vocab, float* out) {
  parallel_for(rows, [&](int64_t r) {
    const float *row = logits + r * vocab, top = largest(row, vocab);
    const float log_total = std::log(sum_of(row, vocab, -kInfinity, [&](Vec v) { return exp(v - top); }));
    for (int64_t i = 0; i < vocab; i += kLanes)
      store(out + r * vocab + i, load(row + i, vocab - i) - top - log_total, vocab - i);
  });
}

// The first largest logit, or -1 if any is NaN or +inf, or none is finite.
inline int64_t argmax(const float* logits, int64_t vocab) {
  float top = -kInfinity;
  int64_t where = -1;
  Vec invalid{};
  for (int64_t first = 0; first < vocab; first += kChunk) {
    Vec best = splat(-kInfinity);
    for (int64_t i = first; i < std::min(vocab, first + kChunk); i += kLanes) {
      const Vec v = load(logits + i, vocab - i, -kInfinity);
      best = max(best, v);
      invalid = (Vec)((Bits)invalid | (Bits)(v < kInfinity ? Vec{} : splat(1)));
    }
    if (const float chunk_top = max_lanes(best); chunk_top > top) top = chunk_top, where = first;
  }
  if (where < 0 || sum_lanes(invalid) != 0) return -1;
  return std::find(logits + where, logits + vocab, top) - logits;
}

// The highest cutoff in [lowest, 1] that `keeps_enough`. It bisects on the bits, which order positive floats.
template <class Predicate>
float highest_cutoff(float lowest, Predicate keeps_enough) {
  uint32_t low = std::bit_cast<uint32_t>(lowest), high = std::bit_cast<uint32_t>(1.f);
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (keeps_enough(std::bit_cast<float>(middle))) low = middle;
    else high = middle - 1;
  }
  return std::bit_cast<float>(low);
}

// MurmurHash3's finalizer.
LT_INLINE Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The Gumbel-max trick, as a race: each token has an exponential variate, and the highest weight / variate wins. The
// variates depend only on the key and the token, so two models with similar weights mostly pick the same token.
inline int64_t race(const float* weights, int64_t vocab, float cutoff, uint64_t key, int64_t likeliest) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  int64_t winner = likeliest;
  float top = 0;
  for (int64_t i = 0; i < vocab; i += kLanes) {
    const Bits hash = mix(mix(lanes + static_cast<uint32_t>(i + key)) ^ static_cast<uint32_t>(key >> 32));
    const Vec uniform = (__builtin_convertvector(hash, Vec) + 0.5f) * 0x1p-32f, weight = load(weights + i, vocab - i);
    // A variate is at least its uniform number, which rules out nearly every token without a logarithm.
    if (max_lanes(weight < cutoff ? splat(-1) : weight - top * uniform) < 0) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float score = weight[lane] < cutoff ? 0 : weight[lane] / -std::log1p(-uniform[lane]);
      if (score > top) top = score, winner = i + lane;
    }
  }
  return winner;
}

inline int64_t sample_row(const float* logits, int64_t vocab, const Sampling& settings) {
  const int64_t best = argmax(logits, vocab);
  if (best < 0 || settings.temperature == 0) return best;

  // Weights are probabilities relative to the top token's. Each filter is a cutoff on them, so ties stay together.
  thread_local Scratch<> scratch;
  float* const weights = scratch.reserve(vocab);
  const float inv_temp = std::min(1 / settings.temperature, 1e30);
  for (int64_t i = 0; i < vocab; i += kLanes)
    store(weights + i, exp((load(logits + i, vocab - i) - logits[best]) * inv_temp), vocab - i);
  const auto mass = [&](float cutoff) {
    return sum_of(weights, vocab, 0, [&](Vec w) { return w >= cutoff ? w : Vec{}; });
  };

  float cutoff = std::numeric_limits<float>::min();
  if (settings.top_k > 0) {
    cutoff = highest_cutoff(cutoff, [&](float f) {
      return sum_of(weights, vocab, 0, [&](Vec w) { return w >= f ? splat(1) : Vec{}; }) >= settings.top_k;
    });
  }
  if (settings.top_p < 1) {
    const double wanted = settings.top_p * mass(cutoff);
    cutoff = highest_cutoff(cutoff, [&](float f) { return mass(f) >= wanted; });
  }
  return race(weights, vocab, std::max<float>(cutoff, settings.min_p), settings.key, best);
}

void sample(const float* logits, int64_t rows, int64_t vocab, const Sampling* settings, int64_t* tokens) {
  parallel_for(rows, [&](int64_t r) { tokens[r] = sample_row(logits + r * vocab, vocab, settings[r]); });
}

}  // namespace
}  // namespace lt
