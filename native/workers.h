// Threads that share a loop over memory, since one core cannot fill the memory bus.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shunter {

class Workers {
 public:
  using Body = std::function<void(size_t begin, size_t end)>;

  // One thread for each core that the process may use, or SHUNTER_HOST_THREADS of them.
  static Workers& Shared();

  // The caller of `For` is one of the `threads`.
  explicit Workers(size_t threads);
  ~Workers();

  // Covers [0, count) in pieces of `grain`, and returns when all are done. `body` must not throw.
  void For(size_t count, size_t grain, const Body& body);

  void Copy(void* to, const void* from, size_t bytes);

 private:
  struct Loop {
    size_t count;
    size_t grain;
    const Body& body;
    std::atomic<size_t> next = 0;
    size_t helpers = 0;  // Guarded by `mutex_`.

    void Run();
  };

  void Serve();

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
