// DLPack capsules for memory that something else owns.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "callback.h"

namespace shunter::dlpack {

// The layout of DLPack's DLManagedTensor.
struct ManagedTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
  void* context;
  void (*deleter)(ManagedTensor*);
};

struct Export {
  ManagedTensor tensor;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  PyObject* owner;
};

// May run on any thread.
inline void Delete(ManagedTensor* tensor) {
  auto* exported = static_cast<Export*>(tensor->context);
  if (exported->owner != nullptr) {
    if (Pass pass; pass) {
      nb::gil_scoped_acquire gil;
      Py_DECREF(exported->owner);
    }
  }
  delete exported;
}

// Whoever takes a capsule renames it, and calls the deleter later.
inline void DeleteIfUnused(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, "dltensor")) return;
  Delete(static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor")));
}

inline nb::object Capsule(uintptr_t address, std::vector<int64_t> shape, std::pair<uint8_t, uint8_t> dtype,
                          std::pair<int32_t, int32_t> device, nb::handle owner) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  auto* e = new Export{{}, std::move(shape), std::move(strides), owner.is_none() ? nullptr : owner.inc_ref().ptr()};
  e->tensor = {reinterpret_cast<void*>(address), device.first, device.second, static_cast<int32_t>(e->shape.size()),
               dtype.first, dtype.second, 1, e->shape.data(), e->strides.data(), 0, e, Delete};
  PyObject* capsule = PyCapsule_New(&e->tensor, "dltensor", DeleteIfUnused);
  if (capsule != nullptr) return nb::steal(capsule);
  nb::python_error error;
  Delete(&e->tensor);
  throw error;
}

}  // namespace shunter::dlpack
