// The one inner product loop: rows of floats times a panel, [depth][kPanel] in some narrow format. Weights, keys and
// values are all stored as panels.
//
// A lane is an output column, so nothing is summed across lanes, and each output is one chain of FMAs in order of
// depth. That is why every tile shape gives the same bits.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace lt {
namespace {

// A panel's line is read as pairs of vectors: pair p covers columns from p * kLanes, and the same in the upper half.
constexpr int kHalf = kPanel / 2, kPairs = kHalf / kLanes;

// Column c shares a 32-bit word with column c + 16, so one load, a shift and a mask give a pair.
struct Bf16Line {
  uint16_t words[kHalf][2];

  uint16_t& operator[](int64_t column) { return words[column % kHalf][column / kHalf]; }
  LT_INLINE void decode(int pair, Vec& low, Vec& high) const {
    const Bits bits = load<Bits>(words[pair * kLanes]);
    low = (Vec)(bits << 16);
    high = (Vec)(bits & 0xffff0000);
  }
};

struct F16Line {
  uint16_t columns[kPanel];

  LT_INLINE void decode(int pair, Vec& low, Vec& high) const {
    low = widen(load<Halves>(columns + pair * kLanes));
    high = widen(load<Halves>(columns + kHalf + pair * kLanes));
  }
};

// Lines come in rounds of kPlanes. A weight's are dealt over planes far apart; a page's simply follow each other,
// since several streams within 4 KiB defeat the CPU's prefetcher.
template <class Line>
struct Panel {
  Line* lines;
  int64_t plane = 1, round = kPlanes;  // distances, in lines

  Line& operator[](int64_t k) const { return lines[k % kPlanes * plane + k / kPlanes * round]; }
};

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row) const { return {data ? (*this)[row] : nullptr, stride}; }
};

// out = start + x * panel. A null `start` is zero; a stride of 0 makes it a bias; it may be `out` itself.
template <class Line>
struct Product {
  Rows<const float> x;
  Panel<Line> panel;
  int64_t depth;
  Rows<const float> start;
  Rows<float> out;
  const Line* next;  // a panel of the same shape that starts here is fetched meanwhile
};

// With 16 registers, 6 rows by one pair take 12 sums, the pair, a broadcast and the mask. With 32, eight rows give
// sums enough to hide the FMA's latency, and more would overflow an 8-way L1 set when rows are 4 KiB apart.
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;

// With few rows, a tile takes more pairs for the sake of independent sums.
constexpr int tile_pairs(int rows) {
  int pairs = kPairs;
  while (pairs * rows > kTileRows) pairs /= 2;
  return pairs;
}

constexpr bool takes_one_pass(int64_t rows) { return rows * kPairs <= kTileRows; }

struct Prefetch {
  const char* at;
  int64_t step;
};

template <int Height, int Width, class Line>
LT_INLINE void tile(const Product<Line>& p, int64_t first_row, int first_pair, Prefetch& prefetch) {
  const Rows<const float> x = p.x.from(first_row), start = p.start.from(first_row);
  const Rows<float> out = p.out.from(first_row);
  const auto column = [&](int v) { return (first_pair + v / 2) * kLanes + v % 2 * kHalf; };
  Vec sums[Height][2 * Width];
  LT_UNROLL for (int r = 0; r < Height; ++r) {
    LT_UNROLL for (int v = 0; v < 2 * Width; ++v) sums[r][v] = start.data ? load(start[r] + column(v)) : Vec{};
  }
  const auto add = [&](const Line& line, int64_t k, int i) __attribute__((always_inline)) {
    LT_UNROLL for (int w = 0; w < Width; ++w) {
      if (w > 0) asm volatile("" : "+r"(k));  // or the compiler keeps each broadcast for this pair, and spills the sums
      Vec low, high;
      line.decode(first_pair + w, low, high);
      LT_UNROLL for (int r = 0; r < Height; ++r) {
        const Vec a = splat((x[r] + i)[k]);
        sums[r][2 * w] = fma(a, low, sums[r][2 * w]);
        sums[r][2 * w + 1] = fma(a, high, sums[r][2 * w + 1]);
        settle(sums[r][2 * w]);
        settle(sums[r][2 * w + 1]);
      }
    }
  };
  // One row reads each line once. Saying so keeps the rest of the step in cache: 4% on Zen 3. Intel's servers are
  // known to slow down on that hint, so AVX-512 goes without.
  constexpr int kLocality = Height == 1 && kLanes == 8 ? 0 : 2;
  const Line* lines = p.panel.lines;
  const int64_t depth = p.depth, plane = p.panel.plane, round = p.panel.round, step = prefetch.step;
  const char* ahead = prefetch.at;
  int64_t k = 0;
  for (; k + kPlanes <= depth; k += kPlanes, lines += round, ahead += step) {
    LT_UNROLL for (int i = 0; i < kPlanes; ++i) {
      __builtin_prefetch(ahead + i * plane * sizeof(Line), 0, kLocality);
      add(lines[i * plane], k, i);
    }
  }
  for (; k < depth; ++k, lines += plane) add(*lines, k, 0);
  prefetch.at = ahead;
  LT_UNROLL for (int r = 0; r < Height; ++r) {
    LT_UNROLL for (int v = 0; v < 2 * Width; ++v) store(out[r] + column(v), sums[r][v]);
  }
}

template <int Height, class Line>
__attribute__((noinline)) void strip(const Product<Line>& p, int64_t first_row, int64_t height, Prefetch& prefetch) {
  if constexpr (Height > 1)
    if (height < Height) return strip<Height - 1>(p, first_row, height, prefetch);
  constexpr int kWidth = tile_pairs(Height);
  for (int pair = 0; pair < kPairs; pair += kWidth) tile<Height, kWidth>(p, first_row, pair, prefetch);
}

template <class Line>
LT_INLINE void multiply(const Product<Line>& p, int64_t rows) {
  // Strips of even height: a last one of a row or two would run at a fraction of the others' speed.
  const int64_t strips = ceil_div(rows, kTileRows), height = rows / strips, taller = rows % strips;
  // The prefetch is spread over all passes, so that memory is busy for as long as the FMAs are.
  const int64_t passes = strips * (kPairs / tile_pairs(height));
  Prefetch prefetch{reinterpret_cast<const char*>(p.next), ceil_div(p.panel.round * sizeof(Line), passes)};
  for (int64_t i = 0; i < strips; ++i)
    strip<kTileRows>(p, i * height + std::min(i, taller), height + (i < taller), prefetch);
}

}  // namespace
}  // namespace lt
