// Passing floats between processes through memory that they share.
//
// Each member of a group has a seat with two buffers, and a count of the chunks that it has published. The buffers take
// turns, so a chunk costs one wait: nobody can be two ahead of a member that is still reading.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "threads.h"

namespace lt {
namespace {

constexpr int64_t kChunkFloats = 1 << 18;

struct Seat {
  alignas(128) std::atomic<uint32_t> published, sleepers;
  int64_t labels[2];
  alignas(128) float buffers[2][kChunkFloats];
};

class Exchange {
 public:
  const std::atomic<uint8_t>* aborted;
  Seat* seats;
  int64_t self, size;

  // `out` is [size][count]. Every member must give the same `tag`.
  void gather(const float* x, int64_t count, int64_t tag, float* out) const {
    for_each_chunk(count, tag, [&](uint32_t turn, int64_t label, int64_t first, int64_t floats) {
      write(turn, label, x + first, floats);
      std::copy_n(x + first, floats, out + self * count + first);
      for (int64_t member = 0; member < size; ++member)
        if (member != self) read(member, turn, label, out + member * count + first, floats);
    });
  }

  // In a group of two, and always in one direction. The sender may run two chunks ahead.
  void send(const float* x, int64_t count) const {
    for_each_chunk(count, 0, [&](uint32_t turn, int64_t label, int64_t first, int64_t floats) {
      await(seats[1 - self], turn - 2);
      write(turn, label, x + first, floats);
    });
  }

  void receive(float* out, int64_t count) const {
    for_each_chunk(count, 0, [&](uint32_t turn, int64_t label, int64_t first, int64_t floats) {
      read(1 - self, turn, label, out + first, floats);
      publish(turn);
    });
  }

 private:
  // Ranks may outnumber cores, so a long wait must leave its core to whoever it waits for.
  static constexpr auto kSpinTime = std::chrono::microseconds(300);
  static constexpr auto kDeadline = std::chrono::minutes(30);  // the supervisor's, for a step

  // The group cannot go on, and no caller may take that for its own failure. The supervisor starts another.
  [[noreturn]] static void give_up(const char* cause) {
    if (cause) std::fprintf(stderr, "A worker gives up: %s\n", cause);
    std::_Exit(1);
  }

  template <class Call>
  void for_each_chunk(int64_t count, int64_t tag, const Call& call) const {
    for (int64_t first = 0; first < count; first += kChunkFloats)
      call(seats[self].published + 1, tag << 40 | count, first, std::min(kChunkFloats, count - first));
  }

  void write(uint32_t turn, int64_t label, const float* x, int64_t floats) const {
    std::copy_n(x, floats, seats[self].buffers[turn % 2]);
    seats[self].labels[turn % 2] = label;
    publish(turn);
  }

  void read(int64_t member, uint32_t turn, int64_t label, float* out, int64_t floats) const {
    await(seats[member], turn);
    if (seats[member].labels[turn % 2] != label) give_up("its peer is in another collective");
    std::copy_n(seats[member].buffers[turn % 2], floats, out);
  }

  void publish(uint32_t turn) const {
    seats[self].published = turn;
#if defined(__linux__)
    if (seats[self].sleepers) syscall(SYS_futex, &seats[self].published, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
  }

  void await(Seat& seat, uint32_t turn) const {
    uint32_t seen;
    const auto arrived = [&] { return static_cast<int32_t>((seen = seat.published) - turn) >= 0; };
    for (int polls = 0; polls < kPollsBeforeYield; relax(polls++))
      if (arrived()) return;
    for (const auto began = std::chrono::steady_clock::now(); !arrived();) {
      const auto waited = std::chrono::steady_clock::now() - began;
      if (*aborted) give_up(nullptr);
      if (waited > kDeadline) give_up("its peer has not answered for 30 minutes");
      if (waited < kSpinTime) relax(kPollsBeforeYield);
      else sleep(seat, seen);
    }
  }

  static void sleep([[maybe_unused]] Seat& seat, [[maybe_unused]] uint32_t seen) {
#if defined(__linux__)
    const timespec most{1, 0};
    ++seat.sleepers;
    syscall(SYS_futex, &seat.published, FUTEX_WAIT, seen, &most, nullptr, 0);
    --seat.sleepers;
#else
    std::this_thread::sleep_for(std::chrono::microseconds(200));
#endif
  }
};

}  // namespace
}  // namespace lt
