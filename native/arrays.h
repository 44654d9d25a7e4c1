// NumPy arrays in pool memory. Everything here needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <vector>

#include "link.h"
#include "pool.h"

namespace shunter {

namespace nb = nanobind;

using Shape = std::vector<int64_t>;

void ImportNumPy();

// Arrays of the values that were packed into `block`. A large one shares the block and keeps it out of `pool`
// while it lives. Small ones are copies, and so are all once callbacks have kept much of the pool.
nb::list Unpack(Pool& pool, const Block& block, const Packing& packing, std::span<const Shape> shapes,
                std::span<const nb::object> dtypes);

// The memory of a C-contiguous array.
Bytes BytesOf(nb::handle array);

// The pool memory that holds the array's, pointing at its first byte, or null.
Block BlockOf(Pool& pool, nb::handle array);

// While it lives, a new NumPy array of one of these sizes is made in the pool on this thread. A callback's fresh
// result then costs no page faults, and the GPU can read it where it lies.
class ResultAllocator {
 public:
  ResultAllocator(Pool& pool, std::span<const Bytes> results);
  ResultAllocator(const ResultAllocator&) = delete;
  ~ResultAllocator();

  // Null unless `bytes` is a size that is still expected.
  void* Allocate(size_t bytes);

 private:
  Pool& pool_;
  std::vector<size_t> expected_;
  ResultAllocator* outer_ = nullptr;
  nb::object outer_handler_;
};

}  // namespace shunter
