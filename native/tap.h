// A tapped value on its way to Python.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "arrays.h"
#include "callback.h"
#include "link.h"
#include "tap_queue.h"

namespace shunter {

// Its budget for each device is SHUNTER_TAP_QUEUE_MIB, or 256 MiB.
TapQueue& SharedTapQueue();

class Tap : public TapQueue::Item {
 public:
  // Starts copying `buffers` to the host and queues them. Waits for room in the queue, never for the device.
  static void Send(const Link& link, int device, std::shared_ptr<Callback> callback,
                   std::span<const Bytes> buffers, std::vector<Shape> shapes);

  Tap(const Link& link, std::shared_ptr<Callback> callback, Packing packing, std::vector<Shape> shapes);

  bool Reached() override { return !reached_ || reached_->Settled(); }

  // Waits for the copy and calls Python. Needs the GIL.
  void Deliver();

 private:
  void StartCopy(const Link& link, std::span<const Bytes> buffers);

  const std::shared_ptr<Callback> callback_;
  const Packing packing_;
  const std::vector<Shape> shapes_;
  Pool& pool_;
  const Block host_;
  Block staged_;
  std::optional<cuda::OwnedEvent> reached_;
  std::optional<cuda::OwnedEvent> copied_;
};

}  // namespace shunter
