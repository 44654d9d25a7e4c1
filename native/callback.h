// A Python function that compiled programs may call, and the gate through which XLA's threads reach Python.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

namespace shunter {

namespace nb = nanobind;

// Shared by its Python handle, by each executable that calls it and by each of its queued taps. Any of them
// may be the last, on any thread, so its Python objects are only put aside then, for `DropRetired`.
struct Callback {
  ~Callback();

  // Null if a live callback has this id.
  static std::shared_ptr<Callback> Register(int64_t id);
  static std::shared_ptr<Callback> Find(int64_t id);

  // Needs the GIL.
  static void DropRetired();

  int64_t id = 0;
  nb::object run;  // Its protocol is in shunter/_native.pyi.
  std::vector<nb::object> argument_dtypes;
  size_t result_count = 0;
  bool on_device = false;
  bool has_peers = false;          // Other devices run it too, and would hang if this one stopped alone.
  std::vector<int> muted_devices;  // Ordinals on which a tap does nothing.
};

// A thread that takes the GIL while the interpreter shuts down is killed where it stands. So a handler holds a
// pass while it needs Python, and the exit waits for the passes that are out.
class Pass {
 public:
  Pass();
  Pass(const Pass&) = delete;
  ~Pass();

  explicit operator bool() const { return granted_; }

  // Grants no more passes. Returns whether all came back in time.
  static bool CloseGate(std::chrono::milliseconds patience);

 private:
  bool granted_;
};

}  // namespace shunter
