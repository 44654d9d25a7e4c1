#include "link.h"

#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <new>

#include "workers.h"

namespace shunter {
namespace {

using cuda::driver;

constexpr size_t kAlignment = 256;
constexpr size_t kIdleHostBytes = size_t{1} << 30;
constexpr size_t kIdleDeviceBytes = size_t{256} << 20;

struct Gpus {
  std::mutex mutex;
  std::map<cuda::Context, std::unique_ptr<Gpu>> by_context;
};

Gpus& gpus() {
  static auto* all = new Gpus;
  return *all;
}

std::vector<Gpu*> AllGpus() {
  std::lock_guard lock(gpus().mutex);
  std::vector<Gpu*> all;
  for (auto& [_, gpu] : gpus().by_context) all.push_back(gpu.get());
  return all;
}

Pool& PageablePool() {
  auto allocate = [](size_t bytes) {
    void* data = std::aligned_alloc(kAlignment, bytes);
    if (data == nullptr) throw std::bad_alloc();
    return data;
  };
  static auto* pool = new Pool(allocate, [](void* data) { std::free(data); }, kIdleHostBytes);
  return *pool;
}

// Portable memory, so one pool serves every GPU.
Pool& PinnedPool() {
  auto allocate = [](size_t bytes) {
    void* data = nullptr;
    driver().MemHostAlloc(&data, bytes, cuda::kHostAllocPortable);
    return data;
  };
  static auto* pool = new Pool(allocate, [](void* data) { driver().MemFreeHost(data); }, SIZE_MAX);
  return *pool;
}

void* AllocateOnDevice(size_t bytes) {
  void* data = nullptr;
  driver().MemAlloc(&data, bytes);
  return data;
}

size_t Total(Pool& pool) {
  Pool::Usage usage = pool.usage();
  return usage.lent + usage.idle;
}

}  // namespace

Gpu::Gpu(cuda::Context context)
    : context(context), staging(AllocateOnDevice, [](void* data) { driver().MemFree(data); }, SIZE_MAX) {
  driver().StreamCreate(&copy_stream, cuda::kStreamNonBlocking);
}

Packing::Packing(std::span<const Bytes> buffers) {
  for (const Bytes& buffer : buffers) {
    offsets.push_back(size);
    size += (buffer.size + kAlignment - 1) / kAlignment * kAlignment;
  }
}

Link::Link(cuda::Stream stream) : stream_(stream) {
  cuda::Context context = nullptr;
  driver().StreamGetCtx(stream, &context);
  scope_.emplace(context);
  std::lock_guard lock(gpus().mutex);
  auto found = gpus().by_context.find(context);
  if (found == gpus().by_context.end()) {
    found = gpus().by_context.emplace(context, std::make_unique<Gpu>(context)).first;
  }
  gpu_ = found->second.get();
}

Pool& Link::pool() const { return gpu_ != nullptr ? PinnedPool() : PageablePool(); }

void Link::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  if (gpu_ != nullptr) return driver().MemcpyAsync(to, from, bytes, stream_);
  Workers::Shared().Copy(to, from, bytes);
}

void Link::Pack(std::byte* to, const Packing& packing, std::span<const Bytes> buffers) const {
  for (size_t i = 0; i < buffers.size(); ++i) Copy(to + packing.offsets[i], buffers[i].data, buffers[i].size);
}

void Link::Wait() const {
  if (gpu_ != nullptr) driver().StreamSynchronize(stream_);
}

bool Link::IsHostMemory(const void* address) const {
  if (gpu_ == nullptr) return true;
  unsigned type = 0;
  driver().PointerGetAttribute(&type, cuda::kPointerMemoryType, address);
  return type == cuda::kMemoryTypeHost;
}

MemoryUsage HeldMemory() {
  MemoryUsage usage{Total(PageablePool()), Total(PinnedPool()), 0};
  for (Gpu* gpu : AllGpus()) usage.device += Total(gpu->staging);
  return usage;
}

void TrimPools() {
  for (Gpu* gpu : AllGpus()) {
    cuda::ContextScope scope(gpu->context);
    gpu->staging.Trim(kIdleDeviceBytes);
    PinnedPool().Trim(kIdleHostBytes);
  }
}

}  // namespace shunter
