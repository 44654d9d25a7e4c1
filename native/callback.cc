#include "callback.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

namespace shunter {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::weak_ptr<Callback>> live;
  std::vector<nb::object> retired;
};

Registry& registry() {
  static auto* all = new Registry;
  return *all;
}

struct Gate {
  std::mutex mutex;
  std::condition_variable returned;
  size_t passes = 0;
  bool closed = false;
};

Gate& gate() {
  static auto* one = new Gate;
  return *one;
}

}  // namespace

Callback::~Callback() {
  std::lock_guard lock(registry().mutex);
  registry().live.erase(id);
  registry().retired.push_back(std::move(run));
  for (nb::object& dtype : argument_dtypes) registry().retired.push_back(std::move(dtype));
}

std::shared_ptr<Callback> Callback::Register(int64_t id) {
  std::lock_guard lock(registry().mutex);
  if (registry().live.contains(id)) return nullptr;
  auto callback = std::make_shared<Callback>();
  callback->id = id;
  registry().live.emplace(id, callback);
  return callback;
}

std::shared_ptr<Callback> Callback::Find(int64_t id) {
  std::lock_guard lock(registry().mutex);
  auto found = registry().live.find(id);
  return found == registry().live.end() ? nullptr : found->second.lock();
}

void Callback::DropRetired() {
  std::vector<nb::object> dropped;  // Outlives the lock: a finaliser may retire further callbacks.
  std::lock_guard lock(registry().mutex);
  dropped.swap(registry().retired);
}

Pass::Pass() {
  std::lock_guard lock(gate().mutex);
  granted_ = !gate().closed;
  gate().passes += granted_;
}

Pass::~Pass() {
  std::lock_guard lock(gate().mutex);
  gate().passes -= granted_;
  gate().returned.notify_all();
}

bool Pass::CloseGate(std::chrono::milliseconds patience) {
  std::unique_lock lock(gate().mutex);
  gate().closed = true;
  return gate().returned.wait_for(lock, patience, [] { return gate().passes == 0; });
}

}  // namespace shunter
