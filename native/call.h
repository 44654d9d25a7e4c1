// A call that the device waits for.
#pragma once

#include <cstdint>
#include <vector>

#include "arrays.h"
#include "callback.h"
#include "link.h"

namespace shunter {

struct Buffers {
  std::vector<Bytes> bytes;
  std::vector<Shape> shapes;
};

// Runs the callback on this thread. `run` is the same on all devices for one run of a program.
void Call(const Link& link, const Callback& callback, const Buffers& arguments, const Buffers& results,
          int device, int64_t run);

}  // namespace shunter
