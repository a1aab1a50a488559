// A kernel's working memory, which a thread keeps from call to call.
#pragma once

#include <vector>

#include "kernels.h"

namespace lt {
namespace {

// Aligned to a cache line, unlike a std::vector<float>: a load that straddles two lines costs twice as much.
template <class T = float>
class Scratch {
 public:
  T* reserve(int64_t count) {
    if (const int64_t lines = ceil_div(count * sizeof(T), sizeof(CacheLine)); lines > std::ssize(lines_))
      lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) CacheLine {
    unsigned char bytes[64];
  };

  std::vector<CacheLine> lines_;
};

}  // namespace
}  // namespace lt
