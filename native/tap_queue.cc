#include "tap_queue.h"

#include <algorithm>
#include <utility>

namespace shunter {

using namespace std::chrono_literals;

TapQueue::Reservation::~Reservation() {
  std::lock_guard lock(queue_.mutex_);
  queue_.lanes_[lane_].bytes -= bytes_;
  queue_.unfinished_.erase(number_);
  queue_.finished_.notify_all();
}

std::unique_ptr<TapQueue::Reservation> TapQueue::Reserve(int lane, size_t bytes) {
  std::unique_lock lock(mutex_);
  size_t& used = lanes_[lane].bytes;
  ++waiting_senders_;
  finished_.wait(lock, [&] { return closed_ || used == 0 || used + bytes <= lane_bytes_; });
  --waiting_senders_;
  if (closed_) return nullptr;
  used += bytes;
  unfinished_.insert(next_number_);
  return std::make_unique<Reservation>(*this, lane, bytes, next_number_++);
}

void TapQueue::Push(std::unique_ptr<Item> item) {
  std::lock_guard lock(mutex_);
  int lane = item->reservation->lane_;
  lanes_[lane].items.push_back(std::move(item));
  ++waiting_items_;
  pushed_.notify_one();
}

TapQueue::Lane* TapQueue::OldestReached() {
  auto number = [](Lane* lane) { return lane->items.front()->reservation->number_; };
  Lane* oldest = nullptr;
  // Looks again after each find: a tap that had to come first may have been reached since the last look.
  for (bool found = true; found;) {
    found = false;
    for (auto& [_, lane] : lanes_) {
      if (lane.items.empty() || (oldest != nullptr && number(&lane) >= number(oldest))) continue;
      if (!lane.items.front()->Reached()) continue;
      oldest = &lane;
      found = true;
    }
  }
  return oldest;
}

std::unique_ptr<TapQueue::Item> TapQueue::Pop() {
  std::unique_lock lock(mutex_);
  for (auto nap = 20us;; nap = std::min(2 * nap, 500us)) {
    pushed_.wait(lock, [&] { return closed_ || waiting_items_ > 0; });
    if (closed_) return nullptr;
    if (Lane* lane = OldestReached()) {
      std::unique_ptr<Item> item = std::move(lane->items.front());
      lane->items.pop_front();
      --waiting_items_;
      return item;
    }
    // CUDA cannot wait for the first of several events, so the heads of the lanes are polled.
    pushed_.wait_for(lock, nap);
  }
}

uint64_t TapQueue::Mark() {
  std::lock_guard lock(mutex_);
  return next_number_;
}

bool TapQueue::WaitUntilFinished(uint64_t mark, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, patience,
                            [&] { return closed_ || unfinished_.empty() || *unfinished_.begin() >= mark; });
}

void TapQueue::Close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  pushed_.notify_all();
  finished_.notify_all();
}

bool TapQueue::holds_up_a_sender() {
  std::lock_guard lock(mutex_);
  return waiting_senders_ > 0;
}

size_t TapQueue::queued_bytes() {
  std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (auto& [_, lane] : lanes_) bytes += lane.bytes;
  return bytes;
}

}  // namespace shunter
