// Carries tapped values from the devices' threads to one consumer, in order and in bounded memory.
//
// Each device has a lane with a budget of its own, and the consumer never waits for a value that its device
// has not reached. Otherwise a device that is held up here could be the one that another device's collective,
// and so the value at the head of the queue, is waiting for.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

namespace shunter {

class TapQueue {
 public:
  // A share of a lane's budget. While it lives, its tap counts as unfinished.
  class Reservation {
   public:
    Reservation(TapQueue& queue, int lane, size_t bytes, uint64_t number)
        : queue_(queue), lane_(lane), bytes_(bytes), number_(number) {}
    Reservation(const Reservation&) = delete;
    ~Reservation() {
      std::lock_guard lock(queue_.mutex_);
      queue_.lanes_[lane_].bytes -= bytes_;
      queue_.unfinished_.erase(number_);
      queue_.finished_.notify_all();
    }

   private:
    friend class TapQueue;
    TapQueue& queue_;
    const int lane_;
    const size_t bytes_;
    const uint64_t number_;
  };

  struct Item {
    virtual ~Item() = default;
    // Whether the device has got as far as this tap. Must not block.
    virtual bool Reached() = 0;
    std::unique_ptr<Reservation> reservation;
  };

  explicit TapQueue(size_t lane_bytes) : lane_bytes_(lane_bytes) {}

  size_t lane_bytes() const { return lane_bytes_; }

  // Waits for room. A value larger than the budget gets an empty lane to itself. Null once closed.
  std::unique_ptr<Reservation> Reserve(int lane, size_t bytes) {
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

  void Push(std::unique_ptr<Item> item) {
    std::lock_guard lock(mutex_);
    int lane = item->reservation->lane_;
    lanes_[lane].items.push_back(std::move(item));
    ++waiting_items_;
    pushed_.notify_one();
  }

  // Waits for the oldest item that has been reached. Null once closed.
  std::unique_ptr<Item> Pop() {
    using namespace std::chrono_literals;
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

  // Names the present moment, for `WaitUntilFinished`.
  uint64_t Mark() {
    std::lock_guard lock(mutex_);
    return next_number_;
  }

  // Whether every tap that began before `mark` finished in time.
  bool WaitUntilFinished(uint64_t mark, std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, patience,
                              [&] { return closed_ || unfinished_.empty() || *unfinished_.begin() >= mark; });
  }

  // Wakes all who wait. What is still queued is never delivered.
  void Close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    pushed_.notify_all();
    finished_.notify_all();
  }

  // Whether anyone is waiting in `Reserve`.
  bool holds_up_a_sender() {
    std::lock_guard lock(mutex_);
    return waiting_senders_ > 0;
  }

  size_t queued_bytes() {
    std::lock_guard lock(mutex_);
    size_t bytes = 0;
    for (auto& [_, lane] : lanes_) bytes += lane.bytes;
    return bytes;
  }

 private:
  struct Lane {
    size_t bytes = 0;
    std::deque<std::unique_ptr<Item>> items;
  };

  Lane* OldestReached() {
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

  const size_t lane_bytes_;
  std::mutex mutex_;
  std::condition_variable pushed_;
  std::condition_variable finished_;
  std::set<uint64_t> unfinished_;
  std::map<int, Lane> lanes_;
  size_t waiting_items_ = 0;
  size_t waiting_senders_ = 0;
  uint64_t next_number_ = 0;
  bool closed_ = false;
};

}  // namespace shunter
