// Buffers that are costly to get, kept for reuse: pinned, pageable or device memory.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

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
  Pool(std::function<void*(size_t)> allocate, std::function<void(void*)> release, size_t idle_limit);
  ~Pool() { Trim(0); }

  Block Take(size_t bytes);

  // Releases idle blocks, largest first, until at most `keep` bytes are idle.
  void Trim(size_t keep);

  Usage usage();

 private:
  void Return(std::byte* data, size_t size);

  const std::function<void*(size_t)> allocate_;
  const std::function<void(void*)> release_;
  const size_t idle_limit_;

  std::mutex mutex_;
  std::multimap<size_t, std::byte*> idle_;
  Usage usage_;
};

}  // namespace shunter
