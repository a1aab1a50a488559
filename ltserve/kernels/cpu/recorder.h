// The time spent in kernels: always its sum and, while someone is profiling, each call.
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
  static constexpr size_t kMostCalls = 1 << 16;  // then whoever asked has gone, or must do with a sample

  struct Call {
    const char* kernel;
    const void* weight;  // which tells the layer, or null
    Clock::time_point began, ended;
    int64_t live_bytes;
    bool nested;
  };

  Clock::duration total{};
  std::vector<Call> calls;
  bool on = false;
  std::optional<int64_t> nested;  // during a step in a job's pause: the bytes that are the job's

  void add(const char* kernel, const void* weight, Clock::time_point began) {
    const auto ended = Clock::now();
    total += ended - began;
    if (!on || calls.size() == kMostCalls) return;
    calls.push_back({kernel, weight, began, ended, Arena::instance().live() - nested.value_or(0), nested.has_value()});
  }
} recorder;

}  // namespace
}  // namespace lt
