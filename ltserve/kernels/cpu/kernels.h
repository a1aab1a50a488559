// What each instruction-set variant provides. Every array is contiguous, and the caller has checked its shape.
//
// One rule holds throughout: the token count and the thread count may choose how work is tiled, but never the
// arithmetic or the order of a sum. So a token's result is the same bits in any company.
#pragma once

#include <cstdint>

namespace lt {

// Matrices are cut into panels of this many columns: in 16 bits, one cache line for each step of a sum.
// A KV page is a panel too, so this is also the number of positions in a block.
constexpr int64_t kPanel = 32;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A core reads memory a third faster from four places at once than from one: its prefetcher runs only so far ahead
// in each. So a panel's lines are dealt out in turn over four planes, and a plane runs on into the next panel's.
constexpr int64_t kPlanes = 4;

// A packed [outputs, inputs] weight: [plane][panel][line].
struct Matrix {
  uint8_t* data;
  int64_t outputs, inputs;

  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t panel_lines() const { return ceil_div(inputs, kPlanes); }  // in each plane
  int64_t bytes() const { return kPlanes * panels() * panel_lines() * kPanel * 2; }
};

// One token's fused projection: its query heads, then its key heads, then its value heads.
struct Heads {
  int64_t queries, kv, dim;

  int64_t width() const { return (queries + 2 * kv) * dim; }
  int64_t group() const { return queries / kv; }
};

struct Rope {
  const int32_t* positions;  // [tokens]
  const float* frequencies;  // [dim / 2]
  const float* query_norm;   // [dim], or null with `key_norm`
  const float* key_norm;
  float eps;
};

struct PagedCache {
  uint16_t* pages;           // [blocks, kv heads, 2, round_up(dim, kPanel), kPanel] halves
  const int32_t* positions;  // [tokens]
  const int32_t* rows;       // [tokens]: each token's row of `tables`
  const int32_t* tables;     // [sequences, table_width] block ids
  int64_t table_width;
};

struct Sampling {
  double temperature, top_k, top_p, min_p;
  double draw;  // uniform in [0, 1)
};

struct Kernels {
  const char* name;
  void (*pack)(const uint16_t* bf16, Matrix packed);
  void (*embed)(const int32_t* ids, int64_t tokens, Matrix table, float* out);
  void (*linear)(const float* x, int64_t tokens, Matrix weight, const float* bias, float* out);
  void (*add_norm)(const float* x, const float* residual, int64_t tokens, int64_t width, const float* weight,
                   float eps, float* normed, float* sum);
  void (*gated_act)(const float* gate_up, int64_t tokens, int64_t width, float* out);
  void (*rope)(const float* qkv, int64_t tokens, Heads heads, const Rope& rope, float* out);
  void (*attention)(const float* qkv, int64_t tokens, Heads heads, const PagedCache& cache, float* out);
  void (*log_softmax)(const float* logits, int64_t rows, int64_t vocab, float* out);
  void (*sample)(const float* logits, int64_t rows, int64_t vocab, const Sampling* settings, int64_t* tokens);
};

extern const Kernels portable, avx2, avx512;

}  // namespace lt
