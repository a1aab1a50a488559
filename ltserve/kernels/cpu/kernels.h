// The interface of each instruction-set variant. Every array is contiguous, and the caller has checked its shape.
//
// All kernels are batch invariant: the token count and the thread count may change how work is tiled, but never the
// arithmetic or the order of a sum. So a token's result is bit-identical in any batch.
#pragma once

#include "matrix.h"

namespace lt {

// One token's fused projection: its query heads, then its key heads, then its value heads.
struct Heads {
  int64_t queries, kv, dim;
  int64_t window = 0;            // the sliding window, including the token itself; 0 for none
  float scale = 0;               // multiplies the scores; 0 means 1 / sqrt(dim)
  float softcap = 0;             // unless it is 0, scores become softcap * tanh(score / softcap)
  bool latent = false;           // the keys serve as the values too, so there are no value heads
  const float* sinks = nullptr;  // [queries]: an extra score in each head's softmax, which has no value

  int64_t sides() const { return latent ? 1 : 2; }
  int64_t width() const { return (queries + sides() * kv) * dim; }
  int64_t group() const { return queries / kv; }
  int64_t first_visible(int64_t position) const { return window && position >= window ? position + 1 - window : 0; }
};

// Added to the positions of a sequence that uses LongRoPE's second set of frequencies. As `LONG_ROPE` in spec/step.py.
constexpr int32_t kLongRope = 1 << 30;

// A row of `width` floats starts with its query heads and its key heads. The first 2 * `pairs` of each head rotate.
struct Rope {
  int64_t width, queries, keys, dim, pairs;
  const int32_t* positions;  // [tokens]
  const float* frequencies;  // [sets, pairs]
  const float* query_norm;   // [dim], or null for no norms
  const float* key_norm;
  float eps;
  float scale = 1;  // multiplies the sines and cosines, as in YaRN
  int64_t axes = 0;  // if not 0, a token has so many positions, and each pair has a frequency for each, mostly zero
};

struct PagedCache {
  void* pages;               // [blocks, kv heads, sides, lines, kPanel]
  bool fp8;                  // or else f16
  const int32_t* positions;  // [tokens]
  const int32_t* rows;       // [tokens]: each token's row of `tables`
  const int32_t* tables;     // [sequences, table_width] block ids
  int64_t table_width;
  int64_t block_lines;               // the stride of `pages`' first dimension; other layers' pages may lie between
  const int32_t* reach = positions;  // [tokens]: the last position that each token sees

  // The lines in a page's keys, and in its values. In fp8, four more lines hold a float scale for each position.
  int64_t lines(int64_t dim) const { return round_up(dim, kPanel) + (fp8 ? 4 : 0); }
};

// A range of queries in one training sequence. Packing may put the sequence's tokens in any rows.
struct Path {
  const int32_t* rows;  // the row of each position
  int64_t first, end;   // the queries' positions
  bool fp8;             // whether the KV cache rounds to fp8, or else to f16
  int64_t first_head, heads;  // of the KV heads, each with the query heads that share it
  const int32_t* reach = nullptr;  // by row, the last position that it sees; null if that is its own

  int64_t reach_of(int64_t position) const { return reach ? reach[rows[position]] : position; }
};

// Rows of floats, which may be a slice of wider ones.
struct RowView {
  const float* data = nullptr;
  int64_t stride = 0;

  const float* operator[](int64_t t) const { return data + t * stride; }
};

// Where a recurrent layer finds its state and leaves it. A slot is a list of blocks, which hold every layer's pages.
//
// A run is a sequence's consecutive tokens. It starts from zeros at position 0, and otherwise from the slot that is its
// row. No run may save to a slot that another reads.
struct StateSlots {
  float* pages;  // [blocks, per_block, lines, columns]
  int64_t block_floats, page_floats, per_block;
  int64_t first_page;  // this layer's, within a slot
  const int32_t* positions;  // [tokens]
  const int32_t* rows;       // [tokens]
  const int32_t* saves;      // [tokens]: the slot that gets the state after each token, or -1
  const int32_t* blocks;     // [slots, width]
  int64_t width;

  bool starts_run(int64_t t) const { return !t || !positions[t] || rows[t] != rows[t - 1]; }

  float* page(int64_t slot, int64_t index) const {
    const int64_t at = first_page + index;
    return pages + blocks[slot * width + at / per_block] * block_floats + at % per_block * page_floats;
  }
};

// These three are also in library.py.
constexpr int64_t kConvChannels = 128, kMaxTaps = 32, kMaxSegment = 64;

// A causal depthwise convolution. A page of its state has the last `taps - 1` inputs of kConvChannels channels.
struct Conv {
  int64_t channels, taps;
  const float* weight;  // [channels, taps], with the oldest input's first
  const float* bias;    // or null
  bool silu;
};

// Each group of heads shares a query and a key. A page of the state is kPanel of a head's values, for every key.
struct ScanShape {
  int64_t groups, heads, key_dim, value_dim;

  int64_t pages() const { return heads * ceil_div(value_dim, kPanel); }
};

// Gated DeltaNet if it has `betas`, and Mamba 2 if it has `skip`. `scan` in reference.py has the formulas.
struct Scan : ScanShape {
  RowView queries, keys, values, steps, betas;
  const float *log_rate, *step_bias, *skip;  // [heads]
  float min_step, max_step;

  bool delta() const { return betas.data; }
};

// Up to kMaxSegment tokens of a packed sequence. It continues from the end of the segment `parent`, or from zeros at -1.
struct Segment {
  int32_t first, end, parent;
};

// The recurrence alone: its queries and keys have been normalized, and its gates computed.
struct ScanGradient : ScanShape {
  int64_t tokens;
  bool delta;
  const float *queries, *keys, *values, *decay, *strength, *d_out;
  float* d_values;
  const Segment* segments;
  int64_t segment_count;
};

// An RMSNorm of each `group` of a row, times the SiLU of a gate.
struct GatedNorm {
  int64_t width, group;
  const float* weight;
  bool shared;  // whether all groups have the same weight
  float eps;
  bool gate_first;  // whether the gate is applied before the norm
};

// One projection's LoRA factors in an adapter slot: at `offset`, A as [rank][inputs], then B as [rank][outputs].
struct LoraEntry {
  int32_t offset, rank;     // a rank of 0 leaves the projection as it is
  int32_t column, outputs;  // the projection's range within the fused layer's outputs
  float scale;
};

struct Adapters {
  const float* x;        // the input to A: the layer's input, after dropout if there is any
  const int32_t* slots;  // [tokens], -1 for none; null if no token has one
  const float* factors;  // [slots, slot_floats]
  int64_t slot_floats;
  const LoraEntry* entries;  // [slots, projections], from this layer's first
  int64_t projections, parts;
};

// This rank's experts in a layer: packed matrices of one shape, `stride` bytes apart.
struct Stack {
  Matrix matrix;  // the weight of expert `first`
  int64_t first, count, stride;

  Matrix operator[](int64_t i) const { return {matrix.data + i * stride, matrix.format, matrix.outputs, matrix.inputs}; }
};

// The routing of a batch. A pair is a token with one of its k experts, and has one row of the output.
struct Routes {
  const int32_t* chosen;  // [tokens, k]
  int64_t tokens, k;
  bool shared;  // whether a token's pairs all read the same input row

  int64_t pairs() const { return tokens * k; }
  int64_t input_row(int64_t pair) const { return shared ? pair / k : pair; }
};

// In the order of `ACTIVATIONS` in ops.py. A gated activation's row is [gate, up]. GELU is the tanh approximation.
struct Activation {
  enum Kind { swiglu, geglu, clamped_swiglu, gelu, softcap, sigmoid, relu2 } kind;
  float alpha = 1, limit = 0;  // clamped_swiglu has both, and softcap has the limit

  int64_t halves() const { return kind < gelu ? 2 : 1; }
};

// How a token's `k` experts are chosen and weighted. With a `bias`, scores are sigmoids, and otherwise a softmax.
struct Routing {
  int64_t k;
  bool normalize;                      // whether the chosen experts' weights sum to 1, before `scale`
  const float* bias = nullptr;         // [experts]: added to the scores for choosing, and not for weighting
  int64_t groups = 1, top_groups = 1;  // only the groups whose two best biased scores sum highest are chosen from
  float scale = 1;
};

struct Sampling {
  double temperature, top_k, top_p, min_p;
  double key;  // a whole number below 2^53, which decides the noise
};

// A float matrix or its transpose, so one of the strides is 1.
struct Strided {
  float* data;
  int64_t row_step, column_step;

  Strided at(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
  Strided transposed() const { return {data, column_step, row_step}; }
};

// Square blocks that follow each other in memory.
struct Blocks {
  Strided first;
  int64_t count, size;

  Strided operator[](int64_t i) const { return {first.data + i * size * size, first.row_step, first.column_step}; }
};

struct Kernels {
  const char* name;
  void (*pack)(const Unpacked& weight, Matrix packed);
  void (*embed)(const int32_t* ids, int64_t tokens, Matrix table, float* out);
  void (*linear)(const float* x, int64_t tokens, Matrix weight, const float* bias, const Adapters&, float* out);
  void (*add_norm)(const float* x, const float* residual, int64_t tokens, int64_t width, const float* weight,
                   const float* bias, float eps, float* normed, float* sum);  // a bias makes it LayerNorm
  void (*gated_act)(const float* gate_up, int64_t tokens, int64_t width, Activation, float* out);
  void (*rope)(const float* qkv, int64_t tokens, const Rope& rope, float* out);
  void (*attention)(const float* qkv, int64_t tokens, Heads heads, const PagedCache& cache, float* out);  // a null `out` only writes
  void (*log_softmax)(const float* logits, int64_t rows, int64_t vocab, float* out);
  void (*sample)(const float* logits, int64_t rows, int64_t vocab, const Sampling* settings, int64_t* tokens);

  void (*linear_backward)(const float* d_out, int64_t tokens, Matrix weight, float* d_x);
  // Handles only adapter slot 0. Adds to `d_factors`, and to `d_x` unless it is null.
  void (*lora_backward)(const float* d_out, int64_t tokens, int64_t inputs, int64_t outputs, const Adapters&,
                        float* d_factors, float* d_x);
  void (*add_norm_backward)(const float* sum, const float* d_normed, const float* d_sum, int64_t tokens, int64_t width,
                            const float* weight, bool centered, float eps, float* d_x);
  void (*gated_act_backward)(const float* gate_up, const float* d_out, int64_t tokens, int64_t width, Activation,
                             float* d_gate_up);
  void (*rope_backward)(const float* qkv, const float* d_out, int64_t tokens, const Rope& rope, float* d_qkv);
  // Adds to `d_qkv`. Unless `d_sinks` is null, writes each query's term of the sinks' gradient, as [tokens, queries].
  void (*attention_backward)(const float* qkv, const float* d_out, Heads heads, const Path& path, float* d_qkv,
                             float* d_sinks);

  void (*route)(const float* logits, int64_t tokens, int64_t experts, Routing, float* weights, int32_t* chosen);
  void (*expert_linear)(const float* x, Routes, Stack, const Adapters&, float* out);
  void (*combine)(const float* rows, const float* weights, int64_t tokens, int64_t k, int64_t width, float* out);
  void (*expert_linear_backward)(const float* d_out, Routes, Stack, float* d_x);  // a row for each pair
  // Like `lora_backward`. Only the stack's shape is read, not its weights.
  void (*expert_lora_backward)(const float* d_out, Routes, Stack, const Adapters&, float* d_factors, float* d_x);

  void (*conv)(RowView x, int64_t tokens, const Conv&, const StateSlots&, float* out);
  void (*scan)(const Scan&, int64_t tokens, const StateSlots&, float* out);
  void (*gated_norm)(const float* x, RowView gate, int64_t tokens, const GatedNorm&, float* out);
  // Every run starts at position 0. `d_sum` is the gradient before the activation.
  void (*conv_backward)(RowView x, const float* d_out, const int32_t* positions, int64_t tokens, const Conv&,
                        float* d_sum, float* d_x);
  // `terms` gets each page's and token's terms of four gradients: the query's, key's, decay's and strength's.
  void (*scan_backward)(const ScanGradient&, int64_t first_page, int64_t pages, float* ends, float* terms);

  // Entry i of a block row is in block column `columns[i]`, and is `left[places[i]]`.
  void (*dsd)(Blocks left, const int32_t* offsets, const int32_t* columns, const int32_t* places, int64_t block_rows,
              Strided right, int64_t width, Strided out);
  void (*sdd)(Strided left, Strided right, int64_t depth, const int32_t* rows, const int32_t* columns, Blocks out);
};

extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16, amx, neon;

}  // namespace lt
