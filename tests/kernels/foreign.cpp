// Compares an emulated variant with the portable one, which the Python tests check against PyTorch. It needs no torch
// library, so it can be cross-compiled.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "kernels.h"
#include "threads.h"
#include "tiles.h"

using namespace lt;
using Floats = std::vector<float>;

#if defined(LT_BF16_DOT)
constexpr float kBackwardTolerance = 0x1p-7f;  // both operands are rounded to bf16
#else
constexpr float kBackwardTolerance = 1e-5f;
#endif

std::mt19937 rng(0);
int checks = 0, failures = 0;

Floats normal(size_t count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(rng);
  return values;
}

void expect(const char* what, int detail, bool good) {
  ++checks;
  if (!good) ++failures, std::printf("FAILED: %s %d\n", what, detail);
}

// `run` fills its output for the tokens [first, first + count).
void compare(const char* what, int detail, int64_t tokens, int64_t width,
             const std::function<void(const Kernels&, int64_t first, int64_t count, float* out)>& run,
             float tolerance = 1e-5f) {
  Floats theirs(tokens * width), ours(tokens * width), pieces(tokens * width);
  run(portable, 0, tokens, theirs.data());
  run(LT_VARIANT, 0, tokens, ours.data());
  float peak = 0;
  for (const float value : theirs) peak = std::max(peak, std::abs(value));
  bool near = peak > 0;
  for (size_t i = 0; i < ours.size(); ++i) near &= std::abs(ours[i] - theirs[i]) <= tolerance * peak;
  expect(what, detail, near);
  for (int64_t first = 0, count = 1; first < tokens; first += count++)
    run(LT_VARIANT, first, std::min(count, tokens - first), pieces.data() + first * width);
  expect("the same bits in pieces", detail, pieces == ours);
}

void check_format(Format format, int64_t outputs, int64_t inputs) {
  const Matrix shape{nullptr, format, outputs, inputs};
  const Geometry& geometry = shape.geometry();
  std::vector<uint8_t> codes(outputs * ceil_div(inputs * geometry.code_bits, 8));
  std::vector<uint8_t> scales(outputs * shape.blocks() * geometry.scale_bytes);
  const bool fp8 = format == Format::fp8 || format == Format::fp8_block;
  for (size_t i = 0; i < codes.size(); ++i) {
    codes[i] = rng();
    if (format == Format::bf16 && i % 2) codes[i] = (codes[i] & 0x81) | 0x3c;
    if (format == Format::f16 && i % 2) codes[i] &= 0xbf;  // below 2, and subnormals too
    if (fp8 && (codes[i] & 0x7f) == 0x7f) codes[i] = 1;
    if (fp8 && i < 32 * size_t(inputs)) codes[i] &= 0x87;  // some rows of subnormals, scaled up below
  }
  for (size_t i = 0; i < scales.size(); ++i) {
    const size_t block_row = i / (scales.size() / outputs) / 128;
    if (format == Format::fp8_block) scales[i] = 0x3c + (i % (scales.size() / outputs) / 4 + block_row) % 2;
    else scales[i] = format == Format::mxfp4 ? 125 + rng() % 4 : 0x30 + rng() % 8;
  }
  Floats factors = normal(outputs), bias = normal(outputs);
  for (int64_t i = 0; fp8 && i < std::min<int64_t>(outputs, 32); ++i) factors[i] *= 1e4f;

  // Activations that every variant's rounding leaves as they are.
  const int64_t tokens = 100;  // enough for every format to be staged
  Floats x(tokens * inputs);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = i % inputs % 16 == 0 ? 127 : i % inputs % 16 == 1 ? 0 : int(rng() % 127) - 63;
  std::vector<int32_t> ids(tokens);
  for (int32_t& id : ids) id = rng() % outputs;

  const auto with_matrix = [&](const Kernels& kernels, const auto& use) {
    std::vector<uint8_t> packed(shape.bytes());
    const Matrix matrix{packed.data(), format, outputs, inputs};
    kernels.pack({codes.data(), scales.data(), geometry.has_factors ? factors.data() : nullptr}, matrix);
    use(matrix);
  };
  const float* const shift = format == Format::f16 ? nullptr : bias.data();  // without one, sums are written in place
  const auto compare_linear = [&](const char* what, const Floats& rows) {
    compare(what, int(format), tokens, outputs, [&](const Kernels& k, int64_t first, int64_t count, float* out) {
      with_matrix(k, [&](Matrix m) { k.linear(rows.data() + first * inputs, count, m, shift, {}, out); });
    });
  };
  compare_linear("linear", x);
  // For 4-bit weights, every variant also rounds other activations alike.
  if (geometry.code_bits == 4) compare_linear("rounding", normal(tokens * inputs));
  compare("embed", int(format), tokens, inputs, [&](const Kernels& k, int64_t first, int64_t count, float* out) {
    with_matrix(k, [&](Matrix m) { k.embed(ids.data() + first, count, m, out); });
  });
  const Floats d_out = normal(tokens * outputs);
  compare("linear_backward", int(format), tokens, inputs, [&](auto& k, int64_t first, int64_t count, float* out) {
    with_matrix(k, [&](Matrix m) { k.linear_backward(d_out.data() + first * outputs, count, m, out); });
  }, kBackwardTolerance);
  if (format != Format::bf16) return;

  const LoraEntry entry{0, 5, 1, int32_t(outputs - 1), 0.5};
  const Floats lora = normal(5 * (inputs + outputs));
  std::vector<int32_t> slots(tokens);
  for (int32_t& slot : slots) slot = rng() % 4 ? 0 : -1;
  const auto adapters = [&](int64_t first) {
    return Adapters{x.data() + first * inputs, slots.data() + first, lora.data(), std::ssize(lora), &entry, 1, 1};
  };
  compare("lora", 0, tokens, outputs, [&](auto& k, int64_t first, int64_t count, float* out) {
    with_matrix(k, [&](Matrix m) { k.linear(adapters(first).x, count, m, nullptr, adapters(first), out); });
  });
  compare("lora_backward", 0, 1, lora.size() + x.size(), [&](auto& k, int64_t, int64_t, float* out) {
    k.lora_backward(d_out.data(), tokens, inputs, outputs, adapters(0), out, out + lora.size());
  });
}

void check_heads(Heads heads) {
  const int64_t tokens = 290, width = heads.width();
  const Floats x = normal(tokens * width), y = normal(tokens * width), weight = normal(width);
  std::vector<int32_t> positions(tokens), rows(tokens), table{3, 1, 4, 0, 5, 9, 2, 6, 8, 7};
  for (int64_t t = 0; t < tokens; ++t) positions[t] = t;

  for (const bool fp8 : {false, true}) {
    const int64_t lines = heads.kv * 2 * (heads.dim + 2 * kPanel);
    std::vector<uint8_t> pages(table.size() * lines * kPanel * 2, 0xff);
    compare("attention", fp8, tokens, heads.queries * heads.dim,
            [&](auto& k, int64_t first, int64_t count, float* out) {
              const PagedCache cache{pages.data(), fp8, positions.data() + first, rows.data(), table.data(), 10, lines};
              k.attention(x.data() + first * width, count, heads, cache, out);
            });
    compare("attention_backward", fp8, 1, tokens * width, [&](auto& k, int64_t, int64_t, float* out) {
      k.attention_backward(x.data(), y.data(), heads, {positions.data(), 40, tokens, fp8, 0, heads.kv}, out, nullptr);
    }, kBackwardTolerance);
  }
  const auto rope_from = [&](int64_t first) {
    return Rope{width, heads.queries, heads.kv, heads.dim, heads.dim / 2, positions.data() + first, y.data(),
                &weight[0], &weight[1], 1e-5f};
  };
  compare("rope", 0, tokens, width, [&](auto& k, int64_t first, int64_t count, float* out) {
    k.rope(x.data() + first * width, count, rope_from(first), out);
  });
  compare("add_norm", 0, tokens, width, [&](auto& k, int64_t first, int64_t count, float* out) {
    Floats sum(count * width);
    k.add_norm(x.data() + first * width, y.data() + first * width, count, width, weight.data(), nullptr, 1e-5f, out,
               sum.data());
  });
  compare("gated_act", 0, tokens, width / 2, [&](auto& k, int64_t first, int64_t count, float* out) {
    k.gated_act(x.data() + first * width, count, width / 2, {Activation::clamped_swiglu, 1.7f, 1}, out);
  });
  compare("row-wise backward", 0, 1, 3 * tokens * width, [&](auto& k, int64_t, int64_t, float* out) {
    k.rope_backward(x.data(), y.data(), tokens, rope_from(0), out);
    k.add_norm_backward(x.data(), y.data(), y.data(), tokens, width, weight.data(), true, 1e-5f, out + tokens * width);
    k.gated_act_backward(x.data(), y.data(), tokens, width / 2, {Activation::geglu}, out + 2 * tokens * width);
  });
  compare("log_softmax", 0, tokens, width, [&](auto& k, int64_t first, int64_t count, float* out) {
    k.log_softmax(x.data() + first * width, count, width, out);
  });
  compare("sample", 0, 20, 1, [&](auto& k, int64_t first, int64_t count, float* out) {
    for (int64_t t = first, token; t < first + count; ++t) {
      const Sampling settings{t % 2 * 0.8, 30, 0.9, 0.01, t * 1e13};
      k.sample(x.data() + t * width, 1, width, &settings, &token);
      out[t - first] = token;
    }
  });
}

void check_recurrent(bool delta) {
  const int64_t tokens = 70, channels = 150, width = 200;
  const ScanShape shape{2, 4, 22, 37};
  const Floats x = normal(tokens * width), y = normal(tokens * width), weight = normal(4 * channels);
  Floats state(shape.pages() * shape.key_dim * kPanel), gates(tokens * shape.heads, 0.01f);
  std::vector<int32_t> positions(tokens), zeros(tokens);
  for (int64_t t = 0; t < tokens; ++t) positions[t] = t;
  const auto slots = [&](int64_t first, int64_t page_floats) {
    return StateSlots{state.data(), 0, page_floats, 100, 0, &positions[first], &zeros[0], &zeros[0], &zeros[0], 1};
  };
  const auto rows = [&](const Floats& all, int64_t first, int64_t column) {
    return RowView{all.data() + first * width + column, width};
  };
  const Conv conv{channels, 4, weight.data(), y.data(), delta};
  compare("conv", delta, tokens, channels, [&](auto& k, int64_t first, int64_t count, float* out) {
    k.conv(rows(x, first, 0), count, conv, slots(first, 3 * kConvChannels), out);
  });
  compare("conv_backward", delta, 1, 2 * tokens * channels, [&](auto& k, int64_t, int64_t, float* out) {
    k.conv_backward(rows(x, 0, 0), y.data(), positions.data(), tokens, conv, out, out + tokens * channels);
  });
  compare("gated_norm", delta, tokens, width, [&](auto& k, int64_t first, int64_t count, float* out) {
    k.gated_norm(&x[first * width], rows(y, first, 0), count, {width, 50, weight.data(), delta, 1e-5f, !delta}, out);
  });
  compare("scan", delta, tokens, 4 * 37, [&](auto& k, int64_t first, int64_t count, float* out) {
    const Scan scan{shape, rows(x, first, 0), rows(x, first, 44), rows(y, first, 0), rows(x, first, 90),
                    delta ? rows(x, first, 100) : RowView{}, &weight[0], &weight[4], delta ? nullptr : &weight[8], 0, 2};
    k.scan(scan, count, slots(first, shape.key_dim * kPanel), out);
  });
  const Segment segments[] = {{0, 30, -1}, {30, 50, 0}, {50, 70, 0}};
  const Floats decay(tokens * shape.heads, 0.9f);
  const int64_t terms = shape.pages() * tokens * (2 * shape.key_dim + 2);
  compare("scan_backward", delta, 1, terms + tokens * width, [&](auto& k, int64_t, int64_t, float* out) {
    Floats ends(shape.pages() * 3 * 2 * kPanel * kPanel);
    const ScanGradient problem{shape, tokens, delta, &x[0], &y[0], &x[1], &decay[0], &gates[0], &y[1],
                               out + terms, segments, 3};
    k.scan_backward(problem, 0, shape.pages(), ends.data(), out);
  });
}

int main() {
  set_threads(2);
  tiles_are_modelled = true;
  for (int format = 0; format < int(std::size(kGeometries)); ++format) {
    check_format(Format(format), 200, 300);
    check_format(Format(format), 33, 7);
  }
  check_heads({6, 2, 64});
  check_heads({7, 1, 12});
  const Floats sinks = normal(5);
  check_heads({5, 1, 40, 0, 0, 2, true, sinks.data()});
  for (const bool delta : {false, true}) check_recurrent(delta);
  std::printf("%s: %d checks, %d failed\n", LT_VARIANT.name, checks, failures);
  return failures != 0;
}
