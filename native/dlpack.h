// DLPack capsules for memory that something else owns.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace shunter {

nanobind::object DLPackCapsule(uintptr_t address, std::vector<int64_t> shape, std::pair<uint8_t, uint8_t> dtype,
                               std::pair<int32_t, int32_t> device, nanobind::handle owner);

}  // namespace shunter
