// All-gather, all-reduce, send and receive between processes, through shared memory.
//
// Each rank has a mailbox with two buffers and a count of the chunks that it has published. The buffers alternate, so a
// chunk costs one wait: no rank can get two chunks ahead of one that is still reading.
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
constexpr int64_t kSavedFloats = 1 << 13;  // that a sum in slices must spare each rank, to repay its second wait

struct Mailbox {
  alignas(128) std::atomic<uint32_t> published, sleepers;
  int64_t stamps[2];  // each buffer's tag and size, to detect ranks that are in different collectives
  alignas(128) float buffers[2][kChunkFloats];
};

class Exchange {
 public:
  const std::atomic<uint8_t>* aborted;
  Mailbox* boxes;
  int64_t self, size;

  // `out` is [size][count]. Every member must give the same `tag`.
  void gather(const float* x, int64_t count, int64_t tag, float* out) const {
    for_each_chunk(count, tag, [&](uint32_t chunk, int64_t stamp, int64_t first, int64_t floats) {
      write(chunk, stamp, x + first, floats);
      std::copy_n(x + first, floats, out + self * count + first);
      for (int64_t member = 0; member < size; ++member)
        if (member != self) read(member, chunk, stamp, out + member * count + first, floats);
    });
  }

  // Adds the members' `x` in rank order, so the bits depend on neither `count` nor the method. In a large sum each
  // member adds one slice and the slices are gathered, so that it reads under 2 * count values however many they are.
  void sum(const float* x, int64_t count, int64_t tag, float* out) const {
    const bool sliced = count * (size - 1) * (size - 2) >= kSavedFloats * size;
    for_each_chunk(count, tag, [&](uint32_t chunk, int64_t stamp, int64_t first, int64_t floats) {
      const auto start = [&](int64_t member) { return floats * member / size; };
      const int64_t from = sliced ? start(self) : 0, to = sliced ? start(self + 1) : floats;
      float* const total = out + first;
      write(chunk, stamp, x + first, floats);
      for (int64_t member = 0; member < size; ++member) {
        const float* const part = member == self ? x + first : arrived(member, chunk, stamp);
        if (member == 0) std::copy(part + from, part + to, total + from);
        else for (int64_t i = from; i < to; ++i) total[i] += part[i];
      }
      if (!sliced) return;
      write(chunk + 1, stamp, total + from, to - from);
      for (int64_t member = 0; member < size; ++member)
        if (member != self) read(member, chunk + 1, stamp, total + start(member), start(member + 1) - start(member));
    });
  }

  // Needs a group of two that always sends in one direction. The sender may run two chunks ahead.
  void send(const float* x, int64_t count) const {
    for_each_chunk(count, 0, [&](uint32_t chunk, int64_t stamp, int64_t first, int64_t floats) {
      await(boxes[1 - self], chunk - 2);
      write(chunk, stamp, x + first, floats);
    });
  }

  void receive(float* out, int64_t count) const {
    for_each_chunk(count, 0, [&](uint32_t chunk, int64_t stamp, int64_t first, int64_t floats) {
      read(1 - self, chunk, stamp, out + first, floats);
      publish(chunk);
    });
  }

 private:
  // Ranks may outnumber cores, so after this long a waiting rank sleeps and frees its core for its peer.
  static constexpr auto kSpinTime = std::chrono::microseconds(300);
  static constexpr auto kDeadline = std::chrono::minutes(30);  // the same as the supervisor's deadline for a step

  // Exits instead of throwing, so that no caller blames its own request for a broken group. The supervisor restarts it.
  [[noreturn]] static void exit_worker(const char* cause) {
    if (cause) std::fprintf(stderr, "A worker gives up: %s\n", cause);
    std::_Exit(1);
  }

  template <class Call>
  void for_each_chunk(int64_t count, int64_t tag, const Call& call) const {
    for (int64_t first = 0; first < count; first += kChunkFloats)
      call(boxes[self].published + 1, tag << 40 | count, first, std::min(kChunkFloats, count - first));
  }

  void write(uint32_t chunk, int64_t stamp, const float* x, int64_t floats) const {
    std::copy_n(x, floats, boxes[self].buffers[chunk % 2]);
    boxes[self].stamps[chunk % 2] = stamp;
    publish(chunk);
  }

  const float* arrived(int64_t member, uint32_t chunk, int64_t stamp) const {
    await(boxes[member], chunk);
    if (boxes[member].stamps[chunk % 2] != stamp) exit_worker("its peer is in another collective");
    return boxes[member].buffers[chunk % 2];
  }

  void read(int64_t member, uint32_t chunk, int64_t stamp, float* out, int64_t floats) const {
    std::copy_n(arrived(member, chunk, stamp), floats, out);
  }

  void publish(uint32_t chunk) const {
    boxes[self].published = chunk;
#if defined(__linux__)
    if (boxes[self].sleepers) syscall(SYS_futex, &boxes[self].published, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
  }

  void await(Mailbox& box, uint32_t chunk) const {
    uint32_t seen;
    const auto arrived = [&] { return static_cast<int32_t>((seen = box.published) - chunk) >= 0; };
    for (int polls = 0; polls < kPollsBeforeYield; relax(polls++))
      if (arrived()) return;
    for (const auto began = std::chrono::steady_clock::now(); !arrived();) {
      const auto waited = std::chrono::steady_clock::now() - began;
      if (*aborted) exit_worker(nullptr);
      if (waited > kDeadline) exit_worker("its peer has not answered for 30 minutes");
      if (waited < kSpinTime) relax(kPollsBeforeYield);
      else sleep(box, seen);
    }
  }

  static void sleep([[maybe_unused]] Mailbox& box, [[maybe_unused]] uint32_t seen) {
#if defined(__linux__)
    const timespec timeout{1, 0};
    ++box.sleepers;
    syscall(SYS_futex, &box.published, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    --box.sleepers;
#else
    std::this_thread::sleep_for(std::chrono::microseconds(200));
#endif
  }
};

}  // namespace
}  // namespace lt
