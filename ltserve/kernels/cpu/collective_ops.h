// The collectives as PyTorch operators.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "arguments.h"
#include "exchange.h"

namespace lt {
namespace {

// `memory` starts with the abort flag, and has this group's mailboxes from `offset` on.
Exchange exchange_of(const Tensor& memory, int64_t offset, int64_t self, int64_t size) {
  uint8_t* bytes = checked<uint8_t>("the shared memory", memory, {kAny});
  check_index("member", self, size);
  TORCH_CHECK(offset > 0 && offset % alignof(Mailbox) == 0 &&
                  offset + size * int64_t{sizeof(Mailbox)} <= memory.size(0),
              "the group's mailboxes do not fit the shared memory");
  return {reinterpret_cast<std::atomic<uint8_t>*>(bytes), reinterpret_cast<Mailbox*>(bytes + offset), self, size};
}

Tensor shared_gather(const Tensor& memory, int64_t offset, int64_t self, int64_t size, const Tensor& x) {
  const float* values = checked<float>("x", x, {kAny});
  Tensor out = floats(size, x.size(0));
  exchange_of(memory, offset, self, size).gather(values, x.size(0), 0, data(out));
  return out;
}

Tensor shared_sum(const Tensor& memory, int64_t offset, int64_t self, int64_t size, const Tensor& x) {
  const float* values = checked<float>("x", x, {kAny});
  Tensor out = floats(1, x.size(0));
  exchange_of(memory, offset, self, size).sum(values, x.size(0), 0, data(out));
  return out;
}

void shared_send(const Tensor& memory, int64_t offset, const Tensor& x) {
  exchange_of(memory, offset, 0, 2).send(checked<float>("x", x, {kAny, kAny}), x.numel());
}

Tensor shared_receive(const Tensor& memory, int64_t offset, int64_t rows, int64_t columns) {
  Tensor out = floats(rows, columns);
  exchange_of(memory, offset, 1, 2).receive(data(out), out.numel());
  return out;
}

// The tensor-parallel group. Without shared memory, it is reached through `remote_sum`, which Python implements.
Exchange tensor_group{nullptr, nullptr, 0, 1};

void join_tensor_group(const MaybeTensor& memory, int64_t offset, int64_t self, int64_t size) {
  tensor_group = memory ? exchange_of(*memory, offset, self, size) : Exchange{nullptr, nullptr, self, size};
}

// Every rank adds the same parts in the same order, so the result is bit-identical across ranks and batch sizes.
Tensor all_reduce(const Tensor& x, int64_t tag) {
  const float* values = checked<float>("x", x, {kAny, kAny});
  const auto began = Clock::now();
  Tensor out;
  if (tensor_group.boxes) {
    tensor_group.sum(values, x.numel(), tag, data(out = floats(x.size(0), x.size(1))));
  } else if (tensor_group.size > 1) {
    static const auto remote = c10::Dispatcher::singleton().findSchemaOrThrow("ltserve::remote_sum", "");
    out = remote.typed<Tensor(const Tensor&, int64_t)>().call(x, tag);
    checked<float>("the sum", out, {x.size(0), x.size(1)});
  } else {
    std::copy_n(values, x.numel(), data(out = floats(x.size(0), x.size(1))));
  }
  recorder.add("all_reduce", nullptr, began);
  return out;
}

void define_collective_ops(torch::Library& m) {
  m.def("seat_bytes", [] { return int64_t{sizeof(Mailbox)}; });  // the shared memory that each rank needs
  m.def("shared_gather", shared_gather);
  m.def("shared_sum", shared_sum);
  m.def("shared_send", shared_send);
  m.def("shared_receive", shared_receive);
  m.def("join_tensor_group", join_tensor_group);
  m.def("remote_sum(Tensor x, int tag) -> Tensor");
}

}  // namespace
}  // namespace lt
