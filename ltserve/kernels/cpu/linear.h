// Packed weights: packing them, multiplying by them, and reading single rows back for the embedding.
#pragma once

#include <bit>
#include <vector>

#include "panel.h"
#include "threads.h"

namespace lt {
namespace {

// With one pass over a panel, memory sets the pace. Fetching this many lines ahead was fastest; four times as many
// lost a tenth.
constexpr int64_t kLinesAhead = 6;

inline Panel<Bf16Line> panel_of(Matrix matrix, int64_t index) {
  const int64_t lines = matrix.panel_lines();
  return {reinterpret_cast<Bf16Line*>(matrix.data) + index * lines, matrix.panels() * lines, 1};
}

void pack(const uint16_t* bf16, Matrix packed) {
  parallel_for(packed.panels(), [&](int64_t panel) {
    const uint16_t* rows = bf16 + panel * kPanel * packed.inputs;
    const int64_t columns = std::min(kPanel, packed.outputs - panel * kPanel);
    for (int64_t k = 0; k < packed.inputs; ++k) {
      Bf16Line line{};
      for (int64_t column = 0; column < columns; ++column) line[column] = rows[column * packed.inputs + k];
      panel_of(packed, panel)[k] = line;
    }
  });
}

void embed(const int32_t* ids, int64_t tokens, Matrix table, float* out) {
  parallel_for(tokens, [&](int64_t t) {
    const auto panel = panel_of(table, ids[t] / kPanel);
    for (int64_t k = 0; k < table.inputs; ++k)
      out[t * table.inputs + k] = std::bit_cast<float>(uint32_t{panel[k][ids[t] % kPanel]} << 16);
  });
}

void linear(const float* x, int64_t tokens, Matrix weight, const float* bias, float* out) {
  const int64_t ahead = takes_one_pass(tokens) ? kLinesAhead : weight.panel_lines();
  parallel_for(weight.panels(), [&](int64_t panel) {
    const int64_t first = panel * kPanel, columns = std::min(kPanel, weight.outputs - first);
    Product<Bf16Line> product{{x, weight.inputs},
                              panel_of(weight, panel),
                              weight.inputs,
                              {bias ? bias + first : nullptr, 0},
                              {out + first, weight.outputs},
                              panel_of(weight, panel).lines + ahead};
    if (columns == kPanel) return multiply(product, tokens);

    // The last panel is short, and tiles read and write whole ones.
    std::vector<float> padded((tokens + 1) * kPanel);
    if (bias) std::copy_n(bias + first, columns, padded.data());
    product.start = {padded.data(), 0};
    product.out = {padded.data() + kPanel, kPanel};
    multiply(product, tokens);
    for (int64_t t = 0; t < tokens; ++t) std::copy_n(product.out[t], columns, out + t * weight.outputs + first);
  });
}

}  // namespace
}  // namespace lt
