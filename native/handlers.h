// The XLA FFI handlers, and what they share.
#pragma once

#include <stdexcept>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace shunter {

namespace ffi = xla::ffi;

struct Target {
  const char* name;
  XLA_FFI_Handler* execute;
  XLA_FFI_Handler* instantiate = nullptr;
};

struct StateType {
  XLA_FFI_TypeId* id;
  const XLA_FFI_TypeInfo* info;
};

std::vector<Target> CallbackTargets(bool cuda);
StateType CallbackStateType(bool cuda);
Target AdamWTarget(bool cuda);
Target CopyTarget(bool cuda);

// No exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

inline ffi::AnyBuffer Operand(const ffi::RemainingArgs& operands, size_t index) {
  auto buffer = operands.get<ffi::AnyBuffer>(index);
  if (buffer.has_error()) throw std::invalid_argument(buffer.error().message());
  return *buffer;
}

inline ffi::AnyBuffer Result(const ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  if (buffer.has_error()) throw std::invalid_argument(buffer.error().message());
  return **buffer;
}

}  // namespace shunter
