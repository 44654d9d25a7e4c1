// The Python module. shunter/_native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <utility>

#include "adamw.h"
#include "callback.h"
#include "dlpack.h"
#include "handlers.h"
#include "tap.h"

namespace shunter {
namespace {

using namespace std::chrono_literals;

struct Handle {
  std::shared_ptr<Callback> callback;
};

std::optional<Handle> Register(int64_t id, nb::object run, std::vector<nb::object> argument_dtypes,
                               size_t result_count, bool on_device, bool has_peers, std::vector<int> muted_devices) {
  Callback::DropRetired();
  std::shared_ptr<Callback> callback = Callback::Register(id);
  if (!callback) return std::nullopt;
  callback->run = std::move(run);
  callback->argument_dtypes = std::move(argument_dtypes);
  callback->result_count = result_count;
  callback->on_device = on_device;
  callback->has_peers = has_peers;
  callback->muted_devices = std::move(muted_devices);
  return Handle{std::move(callback)};
}

nb::dict Targets(bool cuda) {
  std::vector<Target> targets = CallbackTargets(cuda);
  targets.push_back(AdamWTarget(cuda));
  targets.push_back(CopyTarget(cuda));
  nb::dict by_name;
  for (const Target& target : targets) {
    nb::dict stages;
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(target.execute));
    if (target.instantiate) stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(target.instantiate));
    by_name[target.name] = stages;
  }
  return by_name;
}

nb::dict StateTypeCapsules(bool cuda) {
  StateType type = CallbackStateType(cuda);
  nb::dict capsules;
  capsules["type_id"] = nb::capsule(type.id);
  capsules["type_info"] = nb::capsule(type.info);
  return capsules;
}

void ServeTaps(const nb::callable& report) {
  while (true) {
    std::unique_ptr<TapQueue::Item> item;
    {
      nb::gil_scoped_release release;
      item = SharedTapQueue().Pop();
    }
    if (!item) return;
    try {
      static_cast<Tap&>(*item).Deliver();
    } catch (const std::exception& error) {
      report(error.what());
    }
  }
}

// Waits without the GIL, in slices, so that Ctrl-C is heard.
template <typename Wait>
void WaitInterruptibly(Wait wait) {
  while (true) {
    {
      nb::gil_scoped_release release;
      if (wait(50ms)) return;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

void WaitForTaps() {
  uint64_t mark = SharedTapQueue().Mark();
  WaitInterruptibly([&](auto patience) { return SharedTapQueue().WaitUntilFinished(mark, patience); });
  Callback::DropRetired();
  nb::gil_scoped_release release;
  TrimPools();
}

void Close() {
  SharedTapQueue().Close();
  WaitInterruptibly(Pass::CloseGate);
}

nb::dict Memory() {
  MemoryUsage usage = HeldMemory();
  nb::dict bytes;
  bytes["pageable"] = usage.pageable;
  bytes["pinned"] = usage.pinned;
  bytes["device"] = usage.device;
  bytes["queued"] = SharedTapQueue().queued_bytes();
  return bytes;
}

}  // namespace
}  // namespace shunter

NB_MODULE(_native, m) {
  using namespace shunter;
  // Executables, and so callbacks, are still alive when the interpreter ends.
  nb::set_leak_warnings(false);
  ImportNumPy();
  nb::class_<Handle>(m, "Handle");
  m.def("register", Register);
  m.def("targets", Targets);
  m.def("state_type", StateTypeCapsules);
  m.def("serve_taps", ServeTaps);
  m.def("wait_for_taps", WaitForTaps);
  m.def("taps_hold_up_a_step", [] { return SharedTapQueue().holds_up_a_sender(); });
  m.def("close", Close);
  m.def("memory", Memory);
  m.def("dlpack_capsule", dlpack::Capsule, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  m.def("instruction_sets", InstructionSets);
}
