// Records the time spent in kernels: always the total, and each call while profiling is on.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "arena.h"

namespace lt {
namespace {

using Clock = std::chrono::steady_clock;

struct Recorder {
  static constexpr size_t kMaxCalls = 1 << 16;  // bounds memory if the profiler stops reading; later calls are lost

  struct Call {
    const char* kernel;
    const void* weight;  // identifies the layer; may be null
    Clock::time_point began, ended;
    int64_t live_bytes;
    bool nested;
  };

  Clock::duration total{};
  std::vector<Call> calls;
  bool on = false;
  std::optional<int64_t> nested;  // set while a serving step runs inside a paused training step: the job's bytes

  void add(const char* kernel, const void* weight, Clock::time_point began) {
    const auto ended = Clock::now();
    total += ended - began;
    if (!on || calls.size() == kMaxCalls) return;
    calls.push_back({kernel, weight, began, ended, Arena::instance().live() - nested.value_or(0), nested.has_value()});
  }
} recorder;

}  // namespace
}  // namespace lt
