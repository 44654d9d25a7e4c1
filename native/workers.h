// Threads that share a loop over memory, since one core cannot fill the memory bus.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace shunter {

class Workers {
 public:
  using Body = std::function<void(size_t begin, size_t end)>;

  // One thread for each core that the process may use, or SHUNTER_HOST_THREADS of them.
  static Workers& Shared() {
    // Never destroyed, like every singleton here: XLA's threads may outlive static destructors.
    static auto* workers = new Workers(ThreadCount());
    return *workers;
  }

  // The caller of `For` is one of the `threads`.
  explicit Workers(size_t threads) {
    for (size_t i = 1; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~Workers() {
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  // Covers [0, count) in pieces of `grain`, and returns when all are done. `body` must not throw.
  void For(size_t count, size_t grain, const Body& body) {
    if (count <= grain) return body(0, count);
    std::lock_guard turn(turn_);
    Loop loop{count, grain, body};
    {
      std::lock_guard lock(mutex_);
      loop_ = &loop;
      ++generation_;
    }
    posted_.notify_all();
    loop.Run();
    std::unique_lock lock(mutex_);
    loop_ = nullptr;
    left_.wait(lock, [&] { return loop.helpers == 0; });
  }

  void Copy(void* to, const void* from, size_t bytes) {
    if (bytes == 0) return;
    For(bytes, size_t{1} << 20, [=](size_t begin, size_t end) {
      std::memcpy(static_cast<std::byte*>(to) + begin, static_cast<const std::byte*>(from) + begin, end - begin);
    });
  }

 private:
  static size_t ThreadCount() {
    if (const char* text = std::getenv("SHUNTER_HOST_THREADS"); text != nullptr && *text != '\0') {
      char* end = nullptr;
      long count = std::strtol(text, &end, 10);
      if (*end != '\0' || count < 1 || count > 1024) {
        throw std::invalid_argument(std::string("SHUNTER_HOST_THREADS is '") + text +
                                    "'. Set it to a whole number from 1 to 1024, or unset it.");
      }
      return count;
    }
#ifdef __linux__
    if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
    return std::max(1u, std::thread::hardware_concurrency());
  }

  struct Loop {
    size_t count;
    size_t grain;
    const Body& body;
    std::atomic<size_t> next = 0;
    size_t helpers = 0;  // Guarded by `mutex_`.

    void Run() {
      for (size_t begin; (begin = next.fetch_add(grain)) < count;) body(begin, std::min(count, begin + grain));
    }
  };

  void Serve() {
    size_t served = 0;
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return stopping_ || (loop_ != nullptr && generation_ != served); });
      if (stopping_) return;
      served = generation_;
      Loop* loop = loop_;
      ++loop->helpers;
      lock.unlock();
      loop->Run();
      lock.lock();
      if (--loop->helpers == 0) left_.notify_one();
    }
  }

  std::mutex turn_;  // Held for the length of a loop: callers take turns.
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  Loop* loop_ = nullptr;
  size_t generation_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shunter
