// A Python function that compiled programs may call, and the gate through which XLA's threads reach Python.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace shunter {

namespace nb = nanobind;

// Shared by its Python handle, by each executable that calls it and by each of its queued taps. Any of them
// may be the last, on any thread, so its Python objects are only put aside then, for `DropRetired`.
struct Callback {
  ~Callback() {
    std::lock_guard lock(registry().mutex);
    registry().live.erase(id);
    registry().retired.push_back(std::move(run));
    for (nb::object& dtype : argument_dtypes) registry().retired.push_back(std::move(dtype));
  }

  // Null if a live callback has this id.
  static std::shared_ptr<Callback> Register(int64_t id) {
    std::lock_guard lock(registry().mutex);
    if (registry().live.contains(id)) return nullptr;
    auto callback = std::make_shared<Callback>();
    callback->id = id;
    registry().live.emplace(id, callback);
    return callback;
  }

  static std::shared_ptr<Callback> Find(int64_t id) {
    std::lock_guard lock(registry().mutex);
    auto found = registry().live.find(id);
    return found == registry().live.end() ? nullptr : found->second.lock();
  }

  // Needs the GIL.
  static void DropRetired() {
    std::vector<nb::object> dropped;  // Outlives the lock: a finaliser may retire further callbacks.
    std::lock_guard lock(registry().mutex);
    dropped.swap(registry().retired);
  }

  int64_t id = 0;
  nb::object run;  // Its protocol is in shunter/_native.pyi.
  std::vector<nb::object> argument_dtypes;
  size_t result_count = 0;
  bool on_device = false;
  bool has_peers = false;          // Other devices run it too, and would hang if this one stopped alone.
  std::vector<int> muted_devices;  // Ordinals on which a tap does nothing.

 private:
  struct Registry {
    std::mutex mutex;
    std::map<int64_t, std::weak_ptr<Callback>> live;
    std::vector<nb::object> retired;
  };

  static Registry& registry() {
    static auto* all = new Registry;
    return *all;
  }
};

// A thread that takes the GIL while the interpreter shuts down is killed where it stands. So a handler holds a
// pass while it needs Python, and the exit waits for the passes that are out.
class Pass {
 public:
  Pass() {
    std::lock_guard lock(gate().mutex);
    granted_ = !gate().closed;
    gate().passes += granted_;
  }

  Pass(const Pass&) = delete;
  ~Pass() {
    std::lock_guard lock(gate().mutex);
    gate().passes -= granted_;
    gate().returned.notify_all();
  }

  explicit operator bool() const { return granted_; }

  // Grants no more passes. Returns whether all came back in time.
  static bool CloseGate(std::chrono::milliseconds patience) {
    std::unique_lock lock(gate().mutex);
    gate().closed = true;
    return gate().returned.wait_for(lock, patience, [] { return gate().passes == 0; });
  }

 private:
  struct Gate {
    std::mutex mutex;
    std::condition_variable returned;
    size_t passes = 0;
    bool closed = false;
  };

  static Gate& gate() {
    static auto* one = new Gate;
    return *one;
  }

  bool granted_;
};

}  // namespace shunter
