#include "arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace shunter {
namespace {

// Past this, a callback that keeps its arrays would pin ever more of the machine.
constexpr size_t kMostLentBytes = size_t{4} << 30;

// A result is often the last of a few temporaries of its size.
constexpr size_t kAllocationsPerResult = 2;

// The pool memory that arrays point into, by address.
class Loans {
 public:
  struct Loan {
    Pool* pool;
    Block block;
    size_t size;
  };

  void Add(Loan loan) {
    std::lock_guard lock(mutex_);
    loans_.emplace(loan.block.get(), std::move(loan));
  }

  bool End(void* start) {
    std::unique_lock lock(mutex_);
    auto ended = loans_.extract(static_cast<std::byte*>(start));
    lock.unlock();
    return !ended.empty();
  }

  // Its block is null if no loan holds the address.
  Loan Find(void* address) {
    auto* byte = static_cast<std::byte*>(address);
    std::lock_guard lock(mutex_);
    auto after = loans_.upper_bound(byte);
    if (after == loans_.begin()) return {};
    const auto& [start, loan] = *std::prev(after);
    return byte < start + loan.size ? loan : Loan{};
  }

 private:
  std::mutex mutex_;  // NumPy allocates without the GIL too.
  std::map<std::byte*, Loan> loans_;
};

Loans& loans() {
  static auto* all = new Loans;
  return *all;
}

nb::object Owned(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

PyArrayObject* AsArray(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

nb::object NewArray(nb::handle dtype, const Shape& shape, void* data) {
  std::vector<npy_intp> sizes(shape.begin(), shape.end());
  return Owned(PyArray_NewFromDescr(&PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()),
                                    sizes.size(), sizes.data(), nullptr, data,
                                    data == nullptr ? 0 : NPY_ARRAY_CARRAY, nullptr));
}

thread_local ResultAllocator* active_allocator = nullptr;

const PyDataMemAllocator& Stock() {
  static auto* handler = static_cast<PyDataMem_Handler*>(PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler"));
  return handler->allocator;
}

void* Malloc(void*, size_t bytes) {
  void* data = active_allocator != nullptr ? active_allocator->Allocate(bytes) : nullptr;
  return data != nullptr ? data : Stock().malloc(Stock().ctx, bytes);
}

void* Calloc(void*, size_t count, size_t size) { return Stock().calloc(Stock().ctx, count, size); }

void Free(void*, void* data, size_t bytes) {
  if (!loans().End(data)) Stock().free(Stock().ctx, data, bytes);
}

void* Realloc(void*, void* data, size_t bytes) {
  Loans::Loan loan = loans().Find(data);
  if (!loan.block) return Stock().realloc(Stock().ctx, data, bytes);
  void* moved = Stock().realloc(Stock().ctx, nullptr, bytes);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, data, std::min(bytes, loan.size));
  loans().End(data);
  return moved;
}

PyDataMem_Handler pool_handler = {"shunter", 1, {nullptr, Malloc, Calloc, Realloc, Free}};
PyObject* pool_handler_capsule = nullptr;

}  // namespace

void ImportNumPy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  Stock();
  pool_handler_capsule = Owned(PyCapsule_New(&pool_handler, "mem_handler", nullptr)).release().ptr();
}

nb::list Unpack(Pool& pool, const Block& block, const Packing& packing, std::span<const Shape> shapes,
                std::span<const nb::object> dtypes) {
  bool may_lend = packing.size >= kSmallBytes && pool.usage().lent <= kMostLentBytes + packing.size;
  nb::list arrays;
  for (size_t i = 0; i < shapes.size(); ++i) {
    std::byte* data = block.get() + packing.offsets[i];
    size_t bytes = PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(dtypes[i].ptr()));
    for (int64_t size : shapes[i]) bytes *= size;
    bool lend = may_lend && bytes >= kSmallBytes;
    nb::object array = NewArray(dtypes[i], shapes[i], lend ? data : nullptr);
    if (lend) {
      nb::capsule owner(data, [](void* start) noexcept { loans().End(start); });
      loans().Add({&pool, Block(block, data), bytes});
      if (PyArray_SetBaseObject(AsArray(array), owner.release().ptr()) < 0) throw nb::python_error();
    } else if (bytes > 0) {
      std::memcpy(PyArray_DATA(AsArray(array)), data, bytes);
    }
    arrays.append(array);
  }
  return arrays;
}

Bytes BytesOf(nb::handle array) {
  if (!PyArray_Check(array.ptr()) || !PyArray_IS_C_CONTIGUOUS(AsArray(array))) {
    throw std::invalid_argument("A callback's result reached the native library as no contiguous array.");
  }
  return {PyArray_DATA(AsArray(array)), static_cast<size_t>(PyArray_NBYTES(AsArray(array)))};
}

Block BlockOf(Pool& pool, nb::handle array) {
  auto* data = static_cast<std::byte*>(BytesOf(array).data);
  Loans::Loan loan = loans().Find(data);
  return loan.block && loan.pool == &pool ? Block(loan.block, data) : nullptr;
}

ResultAllocator::ResultAllocator(Pool& pool, std::span<const Bytes> results) : pool_(pool) {
  for (const Bytes& result : results) {
    if (result.size >= kSmallBytes) expected_.insert(expected_.end(), kAllocationsPerResult, result.size);
  }
  if (expected_.empty() || pool.usage().lent > kMostLentBytes) return;
  outer_handler_ = Owned(PyDataMem_SetHandler(pool_handler_capsule));
  outer_ = std::exchange(active_allocator, this);
}

ResultAllocator::~ResultAllocator() {
  if (!outer_handler_.is_valid()) return;
  active_allocator = outer_;
  PyObject* ours = PyDataMem_SetHandler(outer_handler_.ptr());
  if (ours == nullptr) PyErr_WriteUnraisable(nullptr);
  Py_XDECREF(ours);
}

void* ResultAllocator::Allocate(size_t bytes) {
  auto found = std::find(expected_.begin(), expected_.end(), bytes);
  if (found == expected_.end()) return nullptr;
  expected_.erase(found);
  try {
    Block block = pool_.Take(bytes);
    loans().Add({&pool_, block, bytes});
    return block.get();
  } catch (const std::exception&) {
    return nullptr;  // NumPy's own memory serves, at the price of a copy.
  }
}

}  // namespace shunter
