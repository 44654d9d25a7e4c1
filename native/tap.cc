#include "tap.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

namespace shunter {
namespace {

// What the smallest tap is charged, for its block, its event and its record.
constexpr size_t kLeastCharge = size_t{16} << 10;

// From here on, the link takes longer than a copy on the device and a second event.
constexpr size_t kStagedBytes = size_t{256} << 10;

size_t LaneBytes() {
  const char* text = std::getenv("SHUNTER_TAP_QUEUE_MIB");
  if (text == nullptr || *text == '\0') return size_t{256} << 20;
  char* end = nullptr;
  long mebibytes = std::strtol(text, &end, 10);
  if (*end != '\0' || mebibytes < 1 || mebibytes > (1 << 20)) {
    throw std::invalid_argument(std::string("SHUNTER_TAP_QUEUE_MIB is '") + text +
                                "'. Set it to a whole number from 1 to 1048576, or unset it.");
  }
  return static_cast<size_t>(mebibytes) << 20;
}

// Null if the value is better sent straight from XLA's buffer, which holds the compute stream meanwhile.
Block TakeStaging(Gpu& gpu, size_t bytes) {
  if (bytes < kStagedBytes || bytes > SharedTapQueue().lane_bytes()) return nullptr;
  try {
    return gpu.staging.Take(bytes);
  } catch (const std::runtime_error&) {
    return nullptr;  // The GPU is full. Any other fault shows in the copy that follows.
  }
}

}  // namespace

TapQueue& SharedTapQueue() {
  static auto* queue = new TapQueue(LaneBytes());
  return *queue;
}

void Tap::Send(const Link& link, int device, std::shared_ptr<Callback> callback, std::span<const Bytes> buffers,
               std::vector<Shape> shapes) {
  Packing packing(buffers);
  // The CPU devices of a GPU machine have ordinals of their own.
  int lane = link.gpu() != nullptr ? device : ~device;
  auto reservation = SharedTapQueue().Reserve(lane, std::max(packing.size, kLeastCharge));
  if (!reservation) return;
  auto tap = std::make_unique<Tap>(link, std::move(callback), std::move(packing), std::move(shapes));
  tap->reservation = std::move(reservation);
  tap->StartCopy(link, buffers);
  SharedTapQueue().Push(std::move(tap));
}

Tap::Tap(const Link& link, std::shared_ptr<Callback> callback, Packing packing, std::vector<Shape> shapes)
    : callback_(std::move(callback)),
      packing_(std::move(packing)),
      shapes_(std::move(shapes)),
      pool_(link.pool()),
      host_(pool_.Take(packing_.size)) {}

void Tap::StartCopy(const Link& link, std::span<const Bytes> buffers) {
  Gpu* gpu = link.gpu();
  if (gpu != nullptr) staged_ = TakeStaging(*gpu, packing_.size);
  link.Pack(staged_ ? staged_.get() : host_.get(), packing_, buffers);
  if (gpu == nullptr) return;
  reached_.emplace().Record(link.stream());
  if (!staged_) return;
  reached_->HoldBack(gpu->copy_stream);
  cuda::driver().MemcpyAsync(host_.get(), staged_.get(), packing_.size, gpu->copy_stream);
  copied_.emplace().Record(gpu->copy_stream);
}

void Tap::Deliver() {
  if (reached_) {
    nb::gil_scoped_release release;
    (copied_ ? copied_ : reached_)->Wait();
    staged_.reset();
  }
  callback_->run(Unpack(pool_, host_, packing_, shapes_, callback_->argument_dtypes));
}

}  // namespace shunter
