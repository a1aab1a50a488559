// The allocator of a worker's tensors: first fit within one memory mapping. malloc cannot report what it holds or be
// given a limit, and returns a forward pass's memory to the system only to page-fault it in again.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "kernels.h"

namespace lt {
namespace {

class Arena final : public c10::Allocator {
 public:
  // Never destroyed, as tensors may outlive every static.
  static Arena& instance() {
    static Arena* const arena = new Arena;
    return *arena;
  }

  void open(uint8_t* base, int64_t bytes) {
    TORCH_CHECK(!base_, "the arena is already open");
    base_ = base, size_ = limit_ = gaps_[0] = bytes;
    c10::SetCPUAllocator(this, 1);
  }

  // No new allocation may end beyond `bytes`, so fragmentation counts against the limit too.
  void limit(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }

  // Returns the pages of the free gaps to the system.
  void trim() {
    const std::lock_guard lock(mutex_);
    const int64_t page = sysconf(_SC_PAGESIZE);
    for (const auto [offset, length] : gaps_) {
      const int64_t first = round_up(offset, page), end = (offset + length) / page * page;
      if (first < end) madvise(base_ + first, end - first, MADV_DONTNEED);
    }
  }

  int64_t live() const { return live_.load(std::memory_order_relaxed); }

  // Returns the bytes in use, their peak and the last refused size since the previous call, and the high-water mark.
  std::vector<int64_t> counts() {
    const std::lock_guard lock(mutex_);
    return {live(), std::exchange(peak_, live()), std::exchange(refused_, 0), high_water_};
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* const data = bytes < kMinBytes ? c10::alloc_cpu(bytes) : take(round_up(bytes, kHeader) + kHeader);
    return {data, data, raw_deleter(), c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) { instance().release(static_cast<uint8_t*>(data)); };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static constexpr size_t kMinBytes = 16 << 10;  // smaller tensors are indices and scalars, and would fragment
  static constexpr int64_t kHeader = 64;           // holds the length, and keeps torch's alignment

  void* take(int64_t length) {
    const std::lock_guard lock(mutex_);
    const auto gap = std::find_if(gaps_.begin(), gaps_.end(), [&](const auto& each) { return each.second >= length; });
    if (gap == gaps_.end() || gap->first + length > limit_) {
      refused_ = length;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "out of memory for a tensor of ", length, " bytes");
    }
    const auto [offset, room] = *gap;
    gaps_.erase(gap);
    if (room > length) gaps_[offset + length] = room - length;
    peak_ = std::max(peak_, live_ += length), high_water_ = std::max(high_water_, offset + length);
    *reinterpret_cast<int64_t*>(base_ + offset) = length;
    return base_ + offset + kHeader;
  }

  void release(uint8_t* data) {
    if (data < base_ || data >= base_ + size_) return c10::free_cpu(data);
    const std::lock_guard lock(mutex_);
    const int64_t offset = data - kHeader - base_, length = *reinterpret_cast<int64_t*>(data - kHeader);
    live_ -= length;
    const auto gap = gaps_.emplace(offset, length).first;
    join_next(gap);
    if (gap != gaps_.begin()) join_next(std::prev(gap));
  }

  void join_next(std::map<int64_t, int64_t>::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps_.erase(next);
  }

  std::mutex mutex_;
  std::map<int64_t, int64_t> gaps_;  // lengths by offset
  uint8_t* base_ = nullptr;
  int64_t size_ = 0, limit_ = 0, peak_ = 0, refused_ = 0, high_water_ = 0;
  std::atomic<int64_t> live_ = 0;
};

}  // namespace
}  // namespace lt
