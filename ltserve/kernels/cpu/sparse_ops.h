// The block-sparse matmuls as PyTorch operators. Index tensors can be mutated in place, so each call checks them.
#pragma once

#include <torch/library.h>

#include "arguments.h"

namespace lt {
namespace {

// Views the last two dimensions of `tensor` as a matrix.
Strided strided_of(const char* name, const Tensor& tensor, int64_t dimensions) {
  TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.dim() == dimensions &&
                  (tensor.stride(-1) == 1 || tensor.stride(-2) == 1),
              name, " must be a float tensor of ", dimensions, " dimensions whose rows or columns are contiguous, not ",
              tensor.scalar_type(), " of shape ", tensor.sizes(), " and strides ", tensor.strides());
  return {data(tensor), tensor.stride(-2), tensor.stride(-1)};
}

Blocks blocks_of(const Tensor& tensor) {
  const Blocks blocks{strided_of("the blocks", tensor, 3), tensor.size(0), tensor.size(1)};
  const int64_t size = blocks.size;
  TORCH_CHECK((size == 16 || size == 32 || size == 64 || size == 128) && tensor.size(2) == size &&
                  (tensor.is_contiguous() || tensor.transpose(1, 2).is_contiguous()),
              "the blocks must be adjacent squares of 16, 32, 64 or 128, not of shape ", tensor.sizes(),
              " and strides ", tensor.strides());
  return blocks;
}

const int32_t* indices_below(const char* name, const Tensor& tensor, int64_t count, int64_t bound) {
  const int32_t* indices = checked<int32_t>(name, tensor, {count});
  for (int64_t i = 0; i < count; ++i) check_index(name, indices[i], bound);
  return indices;
}

void dsd(const Tensor& left, const Tensor& offsets, const Tensor& columns, const Tensor& places, const Tensor& right,
         const Tensor& out) {
  const Blocks blocks = blocks_of(left);
  const Strided from = strided_of("right", right, 2), to = strided_of("out", out, 2);
  TORCH_CHECK(out.size(1) == right.size(1), "out must have ", right.size(1), " columns, not ", out.size(1));
  const int64_t block_rows = out.size(0) / blocks.size;
  const int32_t* starts = indices_below("offset", offsets, block_rows + 1, blocks.count + 1);
  TORCH_CHECK(std::is_sorted(starts, starts + block_rows + 1), "the offsets must not decrease");
  run("dsd", &Kernels::dsd, blocks, starts,
      indices_below("block column", columns, blocks.count, right.size(0) / blocks.size),
      indices_below("block", places, blocks.count, blocks.count), block_rows, from, out.size(1), to);
}

void sdd(const Tensor& left, const Tensor& right, const Tensor& rows, const Tensor& columns, const Tensor& out) {
  const Blocks blocks = blocks_of(out);
  const Strided a = strided_of("left", left, 2), b = strided_of("right", right, 2);
  TORCH_CHECK(right.size(0) == left.size(1), "right must have ", left.size(1), " rows, not ", right.size(0));
  run("sdd", &Kernels::sdd, a, b, left.size(1),
      indices_below("block row", rows, blocks.count, left.size(0) / blocks.size),
      indices_below("block column", columns, blocks.count, right.size(1) / blocks.size), blocks);
}

void define_sparse_ops(torch::Library& m) {
  m.def("dsd(Tensor left, Tensor offsets, Tensor columns, Tensor places, Tensor right, Tensor(a!) out) -> ()", dsd);
  m.def("sdd(Tensor left, Tensor right, Tensor rows, Tensor columns, Tensor(a!) out) -> ()", sdd);
}

}  // namespace
}  // namespace lt
