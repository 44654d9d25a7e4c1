// The handler behind kernel_ffi.py: y[t] = decay[t] * y[t - 1] + x[t], along the last axis.

#include <cstddef>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error Recur(ffi::Buffer<ffi::F32> decay, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  const size_t length = x.dimensions().back();
  for (size_t start = 0; start < x.element_count(); start += length) {
    float state = 0;
    for (size_t t = start; t < start + length; ++t) {
      state = decay.typed_data()[t] * state + x.typed_data()[t];
      y->typed_data()[t] = state;
    }
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Recurrence, Recur,
    ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
