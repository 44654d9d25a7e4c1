// How bytes pass between XLA's buffers and host memory: over a CUDA stream, or by memcpy on the CPU platform.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cuda_driver.h"
#include "pool.h"

namespace shunter {

// Below this a copy costs less than the bookkeeping that would avoid it.
inline constexpr size_t kSmallBytes = size_t{64} << 10;

// What is kept for each CUDA device.
struct Gpu {
  explicit Gpu(cuda::Context context);

  cuda::Context context;
  cuda::Stream copy_stream = nullptr;
  Pool staging;  // Device memory in which a tapped value waits for the link.
};

struct Bytes {
  void* data;
  size_t size;
};

// Where each of several buffers lies in one block.
struct Packing {
  explicit Packing(std::span<const Bytes> buffers);

  std::vector<size_t> offsets;
  size_t size = 0;
};

// Lives for one run of a handler, and keeps the stream's context current meanwhile.
class Link {
 public:
  Link() = default;
  explicit Link(cuda::Stream stream);

  // Both null on the CPU platform.
  Gpu* gpu() const { return gpu_; }
  cuda::Stream stream() const { return stream_; }

  // Host memory that this link reaches at full speed.
  Pool& pool() const;

  // Starts a copy in the stream's order. A source in pageable memory may be freed as soon as it returns.
  void Copy(void* to, const void* from, size_t bytes) const;
  void Pack(std::byte* to, const Packing& packing, std::span<const Bytes> buffers) const;
  void Wait() const;

  bool IsHostMemory(const void* address) const;

 private:
  cuda::Stream stream_ = nullptr;
  Gpu* gpu_ = nullptr;
  std::optional<cuda::ContextScope> scope_;
};

struct MemoryUsage {
  size_t pageable;
  size_t pinned;
  size_t device;
};

MemoryUsage HeldMemory();

// Freeing CUDA memory waits for the device, and in a handler that could deadlock with a collective that still
// awaits this thread's launch. So those pools shrink only here, when the caller has waited for its steps.
void TrimPools();

}  // namespace shunter
