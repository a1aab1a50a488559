// The matmul microkernel: rows of floats times a panel, which is [depth][kPanel] in a narrow format. Weights, keys and
// values are all stored as panels.
//
// A SIMD lane is an output column, so nothing is summed across lanes, and each output is one chain of FMAs along the
// depth. That is why every tile shape gives bit-identical results.
#pragma once

#include "kernels.h"
#include "lines.h"
#include "scratch.h"
#include "vec.h"

namespace lt {
namespace {

// The hardware prefetcher runs only so far ahead in each stream. So a weight's lines are interleaved over kPlanes
// separate regions, called planes, each of which continues into the next panel. Zen 3 reads a third faster from four
// than from one, and loses a tenth if we prefetch four times as far ahead. Zen 5 reads a tenth faster from two planes
// with a long prefetch distance, and Ice Lake from four.
#if defined(LT_BF16_DOT)
constexpr int64_t kPlanes = 2, kBytesAhead = 2048, kScalesAhead = 32;  // the last is in blocks
#else
constexpr int64_t kPlanes = 4, kBytesAhead = kLanes == 16 ? 1024 : 384, kScalesAhead = 8;
#endif

inline int64_t plane_bytes(Matrix matrix) { return matrix.code_bytes() / kPlanes; }
inline uint8_t* first_line(Matrix matrix, int64_t panel) {
  return matrix.data + panel * (matrix.panel_bytes() / kPlanes);
}

// A round is kPlanes consecutive lines. In a weight each is in its own plane. In a KV page they are contiguous, since
// several streams within 4 KiB defeat the hardware prefetcher.
template <class Line>
struct Panel {
  Line* lines;
  int64_t plane = 1, round = kPlanes;  // strides, in lines

  Line& operator[](int64_t k) const { return lines[k % kPlanes * plane + k / kPlanes * round]; }
};

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row) const { return {data ? (*this)[row] : nullptr, stride}; }
};

// Unrelated memory that a matmul prefetches a little at a time. Prefetching it all at once would stall the core.
struct ExtraFetch {
  const char* data = nullptr;
  int64_t bytes = 0;
};

// out = start + x * panel. A null `start` is zero; it may be `out` itself.
template <class Line>
struct Matmul {
  Rows<const float> x;
  Panel<Line> panel;
  int64_t depth;
  Rows<const float> start;
  Rows<float> out;
  const Line* next;  // the next panel of the same shape, which is prefetched meanwhile
  ExtraFetch extra = {};
};

// With 16 registers, 6 rows by one pair take 12 sums, the pair, a broadcast and the mask. With 32, eight rows give
// sums enough to hide the FMA's latency, and more would overflow an 8-way L1 set when rows are 4 KiB apart.
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;

// With few rows, a tile takes more pairs, so that it has enough independent accumulators.
constexpr int tile_pairs(int rows) {
  int pairs = kPairs;
  while (pairs * rows > kTileRows) pairs /= 2;
  return pairs;
}

// Cuts rows into even parts: a last one of a row or two would run at a fraction of the others' speed.
template <int64_t Most>
struct EvenParts {
  int64_t count, least, taller;

  explicit EvenParts(int64_t rows) : count(ceil_div(rows, Most)), least(rows / count), taller(rows % count) {}
  int64_t first(int64_t i) const { return i * least + std::min(i, taller); }
  int64_t height(int64_t i) const { return least + (i < taller); }
  int64_t holding(int64_t row) const { return row < first(taller) ? row / (least + 1) : (row - taller) / least; }
};

using Strips = EvenParts<kTileRows>;

// A task multiplies one panel by one block of tokens. So a block's activations stay in cache, and a narrow matrix
// still has a task for each of many cores. Each block's activations are arranged on their own.
constexpr int64_t kBlockTokens = 192;
using TokenBlocks = EvenParts<kBlockTokens>;

constexpr bool takes_one_pass(int64_t rows) { return rows * kPairs <= kTileRows; }

constexpr int kReadOnce = 0, kToL2 = 2, kToL1 = 3;  // prefetch hints

LT_INLINE bool is_amd() {
#if (defined(LT_AVX2) || defined(LT_AVX512)) && !defined(LT_EMULATED)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Whether to prefetch with the non-temporal hint when a single row reads each line once. That keeps the rest of the
// step in cache, which gains 4% on Zen 3 and Zen 5, but nearly halves Ice Lake's read speed.
LT_INLINE bool hints_read_once() { return is_amd(); }

template <class Line, int Locality>
LT_INLINE void prefetch_line(const void* line) {
  LT_UNROLL for (size_t i = 0; i < sizeof(Line); i += 64) __builtin_prefetch(static_cast<const char*>(line) + i, 0, Locality);
}

struct Prefetch {
  const char* at;
  int64_t step;
  const char *extra, *extra_end;  // one cache line of this is prefetched in each round
};

template <class Line>
LT_INLINE void accumulate(float x, Vec low, Vec high, Vec* sums) {
  sums[0] = Line::multiply_add(splat(x), low, sums[0]);
  sums[1] = Line::multiply_add(splat(x), high, sums[1]);
  pin_register(sums[0]);
  pin_register(sums[1]);
}

// Walks along a tile's rows of `x`. x86 addressing adds a stride once or twice for free, so three rows share a pointer.
// Otherwise gcc keeps a pointer for each row and step, and spills them.
template <int Height>
class Cursor {
 public:
  explicit Cursor(Rows<const float> x) : stride_(x.stride * sizeof(float)) {
    LT_UNROLL for (int i = 0; i < kBases; ++i) bases_[i] = reinterpret_cast<const char*>(x[3 * i]);
  }

  LT_INLINE float at(int row, int step) const {
    return load<float>(bases_[row / 3] + row % 3 * stride_ + step * sizeof(float));
  }
  // Emits no instruction, but makes the compiler recompute each address and repeat each load.
  LT_INLINE void force_reload() {
    asm volatile("" : "+r"(stride_));
    LT_UNROLL for (int i = 0; i < kBases; ++i) asm volatile("" : "+r"(bases_[i]));
  }
  LT_INLINE void advance(int steps) {
    LT_UNROLL for (int i = 0; i < kBases; ++i) bases_[i] += steps * sizeof(float);
  }

 private:
  static constexpr int kBases = ceil_div(Height, 3);
  const char* bases_[kBases];
  int64_t stride_;
};

template <int Height, int Width, int Locality, class Line>
LT_INLINE void tile(const Matmul<Line>& p, int64_t first_row, int first_pair, Prefetch& prefetch) {
  Cursor<Height> x(p.x.from(first_row));
  const Rows<const float> start = p.start.from(first_row);
  const Rows<float> out = p.out.from(first_row);
  const auto column = [&](int v) { return (first_pair + v / 2) * kLanes + v % 2 * kHalf; };
  Vec sums[Height][2 * Width];
  LT_UNROLL for (int r = 0; r < Height; ++r) {
    LT_UNROLL for (int v = 0; v < 2 * Width; ++v) sums[r][v] = start.data ? load(start[r] + column(v)) : Vec{};
  }
  const auto add = [&](const Line& line, int i) __attribute__((always_inline)) {
    LT_UNROLL for (int w = 0; w < Width; ++w) {
      if (Height > 4 || w > 0) x.force_reload();  // keeping the last pair's broadcasts would spill the sums
      Vec low, high;
      line.decode(first_pair + w, low, high);
      LT_UNROLL for (int r = 0; r < Height; ++r) accumulate<Line>(x.at(r, i), low, high, sums[r] + 2 * w);
    }
  };
  const Line* lines = p.panel.lines;
  const int64_t depth = p.depth, plane = p.panel.plane, round = p.panel.round, step = prefetch.step;
  const char *ahead = prefetch.at, *extra = prefetch.extra;
  int64_t k = 0;
  for (; k + kPlanes <= depth; k += kPlanes, x.advance(kPlanes), lines += round, ahead += step) {
    if (Height > 4 && extra < prefetch.extra_end) [[unlikely]]  // with fewer rows, memory has no bandwidth to spare
      __builtin_prefetch(std::exchange(extra, extra + 64), 0, kToL2);
    LT_UNROLL for (int i = 0; i < kPlanes; ++i) {
      prefetch_line<Line, Locality>(ahead + i * plane * sizeof(Line));
      add(lines[i * plane], i);
    }
  }
  for (; k < depth; ++k, x.advance(1), lines += plane) add(*lines, 0);
  prefetch.at = ahead, prefetch.extra = extra;
  LT_UNROLL for (int r = 0; r < Height; ++r) {
    LT_UNROLL for (int v = 0; v < 2 * Width; ++v) store(out[r] + column(v), sums[r][v]);
  }
}

template <int Height, class Line>
__attribute__((noinline)) void strip(const Matmul<Line>& p, int64_t first_row, int64_t height, Prefetch& prefetch) {
  if constexpr (Height > 1)
    if (height < Height) return strip<Height - 1>(p, first_row, height, prefetch);
  constexpr int kWidth = tile_pairs(Height);
  for (int pair = 0; pair < kPairs; pair += kWidth) {
    if (Height == 1 && hints_read_once()) tile<Height, kWidth, kReadOnce>(p, first_row, pair, prefetch);
    else tile<Height, kWidth, kToL2>(p, first_row, pair, prefetch);
  }
}

template <class Line>
LT_INLINE void multiply(const Matmul<Line>& p, int64_t rows) {
  const Strips strips(rows);
  // The prefetch is spread over all passes, so that memory is busy for as long as the FMAs are.
  const int64_t passes = strips.count * (kPairs / tile_pairs(strips.least));
  Prefetch prefetch{reinterpret_cast<const char*>(p.next), ceil_div(p.panel.round * sizeof(Line), passes),
                    p.extra.data, p.extra.data + p.extra.bytes};
  for (int64_t i = 0; i < strips.count; ++i) strip<kTileRows>(p, strips.first(i), strips.height(i), prefetch);
}

}  // namespace
}  // namespace lt
