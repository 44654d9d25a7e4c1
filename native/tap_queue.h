// Carries tapped values from the devices' threads to one consumer, in order and in bounded memory.
//
// Each device has a lane with a budget of its own, and the consumer never waits for a value that its device
// has not reached. Otherwise a device that is held up here could be the one that another device's collective,
// and so the value at the head of the queue, is waiting for.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

namespace shunter {

class TapQueue {
 public:
  // A share of a lane's budget. While it lives, its tap counts as unfinished.
  class Reservation {
   public:
    Reservation(TapQueue& queue, int lane, size_t bytes, uint64_t number)
        : queue_(queue), lane_(lane), bytes_(bytes), number_(number) {}
    Reservation(const Reservation&) = delete;
    ~Reservation();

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
  std::unique_ptr<Reservation> Reserve(int lane, size_t bytes);

  void Push(std::unique_ptr<Item> item);

  // Waits for the oldest item that has been reached. Null once closed.
  std::unique_ptr<Item> Pop();

  // Names the present moment, for `WaitUntilFinished`.
  uint64_t Mark();

  // Whether every tap that began before `mark` finished in time.
  bool WaitUntilFinished(uint64_t mark, std::chrono::milliseconds patience);

  // Wakes all who wait. What is still queued is never delivered.
  void Close();

  // Whether anyone is waiting in `Reserve`.
  bool holds_up_a_sender();

  size_t queued_bytes();

 private:
  struct Lane {
    size_t bytes = 0;
    std::deque<std::unique_ptr<Item>> items;
  };

  Lane* OldestReached();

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
