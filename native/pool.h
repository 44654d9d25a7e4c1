// Buffers that are costly to get, kept for reuse: pinned, pageable or device memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace shunter {

// Goes back to its pool when the last owner lets go. The pool must outlive it.
using Block = std::shared_ptr<std::byte>;

class Pool {
 public:
  struct Usage {
    size_t lent = 0;
    size_t idle = 0;
  };

  // `allocate` throws if it has no memory. A block that would raise the idle bytes over `idle_limit` is
  // released as it comes back, by whichever thread returns it.
  Pool(std::function<void*(size_t)> allocate, std::function<void(void*)> release, size_t idle_limit)
      : allocate_(std::move(allocate)), release_(std::move(release)), idle_limit_(idle_limit) {}
  ~Pool() { Trim(0); }

  Block Take(size_t bytes) {
    size_t size = RoundUp(bytes);
    std::byte* data = nullptr;
    {
      std::lock_guard lock(mutex_);
      auto found = idle_.lower_bound(size);
      if (found != idle_.end() && found->first <= 2 * size) {
        size = found->first;
        data = found->second;
        idle_.erase(found);
        usage_.idle -= size;
        usage_.lent += size;
      }
    }
    if (data == nullptr) {
      // Outside the lock: pinning takes about half a second for each GiB.
      data = static_cast<std::byte*>(allocate_(size));
      std::lock_guard lock(mutex_);
      usage_.lent += size;
    }
    return Block(data, [this, size](std::byte* returned) { Return(returned, size); });
  }

  // Releases idle blocks, largest first, until at most `keep` bytes are idle.
  void Trim(size_t keep) {
    std::vector<std::byte*> surplus;
    {
      std::lock_guard lock(mutex_);
      while (usage_.idle > keep) {
        auto largest = std::prev(idle_.end());
        surplus.push_back(largest->second);
        usage_.idle -= largest->first;
        idle_.erase(largest);
      }
    }
    for (std::byte* data : surplus) release_(data);
  }

  Usage usage() {
    std::lock_guard lock(mutex_);
    return usage_;
  }

 private:
  static constexpr size_t kPage = 4096;

  // Eight sizes between one power of two and the next: near sizes share blocks, and little is wasted.
  static size_t RoundUp(size_t bytes) {
    size_t step = std::max(kPage, std::bit_floor(bytes) / 8);
    return std::max(step, (bytes + step - 1) / step * step);
  }

  void Return(std::byte* data, size_t size) {
    {
      std::lock_guard lock(mutex_);
      usage_.lent -= size;
      if (usage_.idle + size <= idle_limit_) {
        idle_.emplace(size, data);
        usage_.idle += size;
        return;
      }
    }
    release_(data);
  }

  const std::function<void*(size_t)> allocate_;
  const std::function<void(void*)> release_;
  const size_t idle_limit_;

  std::mutex mutex_;
  std::multimap<size_t, std::byte*> idle_;
  Usage usage_;
};

}  // namespace shunter
