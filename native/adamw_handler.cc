// AdamW on the host's cores, for buffers wherever XLA keeps them.
//
// Operands: scalars, gradient, mu, nu and perhaps weights. Results: mu, nu and the weights, aliased to their
// operands, then perhaps `out`. Host buffers are used in place. Device buffers pass through a ring of pinned
// slots, so that one chunk arrives and another leaves while a third is computed.
#include <algorithm>
#include <array>
#include <cstring>

#include "adamw.h"
#include "handlers.h"
#include "link.h"

namespace shunter {
namespace {

using cuda::driver;

constexpr size_t kChunk = size_t{1} << 22;
constexpr size_t kSlots = 3;

enum Role { kGradient, kMu, kNu, kWeights, kOut, kRoles };

struct Array {
  std::byte* data = nullptr;
  Format format = Format::kNone;

  size_t Bytes(size_t count) const { return count * (format == Format::kF32 ? 4 : 2); }
};

using Arrays = std::array<Array, kRoles>;

Array Describe(const ffi::AnyBuffer& buffer, size_t count, bool may_be_bf16) {
  bool narrow = may_be_bf16 && buffer.element_type() == ffi::BF16;
  if (buffer.element_count() != count || !(narrow || buffer.element_type() == ffi::F32)) {
    throw std::invalid_argument("AdamW needs arrays of one size: f32 state, and an f32 or bf16 gradient.");
  }
  return {static_cast<std::byte*>(buffer.untyped_data()), narrow ? Format::kBF16 : Format::kF32};
}

void Compute(const AdamWScalars& scalars, const Arrays& a, size_t count, std::string_view instruction_set) {
  auto floats = [&](Role role) { return reinterpret_cast<float*>(a[role].data); };
  AdamW(scalars,
        {count, a[kGradient].data, a[kGradient].format, floats(kMu), floats(kNu), floats(kWeights), a[kOut].data,
         a[kOut].format},
        instruction_set);
}

// The compute stream must be idle.
void Pipeline(const Link& link, const AdamWScalars& scalars, const Arrays& arrays, size_t count,
              std::string_view instruction_set) {
  struct Slot {
    std::array<Block, kRoles> blocks;
    cuda::OwnedEvent arrived;
    cuda::OwnedEvent left;
  };
  std::array<Slot, kSlots> slots;
  const size_t chunks = (count + kChunk - 1) / kChunk;
  for (size_t role = 0; role < kRoles; ++role) {
    if (arrays[role].data == nullptr || link.IsHostMemory(arrays[role].data)) continue;
    for (size_t i = 0; i < std::min(chunks, kSlots); ++i) {
      slots[i].blocks[role] = link.pool().Take(arrays[role].Bytes(std::min(count, kChunk)));
    }
  }

  cuda::Stream inbound = link.gpu()->copy_stream;
  auto length = [&](size_t chunk) { return std::min(kChunk, count - chunk * kChunk); };
  auto home = [&](size_t role, size_t chunk) { return arrays[role].data + arrays[role].Bytes(chunk * kChunk); };
  auto fetch = [&](size_t chunk) {
    Slot& slot = slots[chunk % kSlots];
    slot.left.HoldBack(inbound);
    for (size_t role = kGradient; role < kOut; ++role) {
      if (!slot.blocks[role]) continue;
      driver().MemcpyAsync(slot.blocks[role].get(), home(role, chunk), arrays[role].Bytes(length(chunk)), inbound);
    }
    slot.arrived.Record(inbound);
  };

  fetch(0);
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    if (chunk + 1 < chunks) fetch(chunk + 1);
    Slot& slot = slots[chunk % kSlots];
    Arrays local = arrays;
    for (size_t role = 0; role < kRoles; ++role) {
      if (arrays[role].data == nullptr) continue;
      local[role].data = slot.blocks[role] ? slot.blocks[role].get() : home(role, chunk);
    }
    slot.arrived.Wait();
    Compute(scalars, local, length(chunk), instruction_set);
    for (size_t role = kMu; role < kRoles; ++role) {
      if (slot.blocks[role]) link.Copy(home(role, chunk), local[role].data, arrays[role].Bytes(length(chunk)));
    }
    slot.left.Record(link.stream());
  }
  link.Wait();
}

void Run(const Link& link, const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
         std::string_view instruction_set) {
  ffi::AnyBuffer packed = Operand(operands, 0);
  const size_t count = Operand(operands, 1).element_count();
  const size_t states = operands.size() - 2;
  if (packed.size_bytes() != sizeof(AdamWScalars) || states < 2 || states > 3 || results.size() > states + 1) {
    throw std::invalid_argument("AdamW was given the wrong operands. Rebuild shunter's native library.");
  }
  if (count == 0) return;

  Arrays arrays;
  arrays[kGradient] = Describe(Operand(operands, 1), count, true);
  for (size_t i = 0; i < states; ++i) {
    arrays[kMu + i] = Describe(Result(results, i), count, false);
    if (arrays[kMu + i].data != Operand(operands, 2 + i).untyped_data()) {
      throw std::invalid_argument("AdamW works in place, but its state is not aliased to its results.");
    }
  }
  if (results.size() > states) arrays[kOut] = Describe(Result(results, states), count, true);

  Block landing = link.pool().Take(sizeof(AdamWScalars));
  link.Copy(landing.get(), packed.untyped_data(), sizeof(AdamWScalars));
  link.Wait();
  AdamWScalars scalars;
  std::memcpy(&scalars, landing.get(), sizeof(scalars));

  if (link.gpu() == nullptr) return Compute(scalars, arrays, count, instruction_set);
  Pipeline(link, scalars, arrays, count, instruction_set);
}

ffi::Error OnCpu(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view instruction_set) {
  return Guarded([&] { Run(Link(), operands, results, instruction_set); });
}

ffi::Error OnCuda(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view instruction_set) {
  return Guarded([&] { Run(Link(stream), operands, results, instruction_set); });
}

XLA_FFI_DEFINE_HANDLER(kOnCpu, OnCpu,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("instruction_set"));

XLA_FFI_DEFINE_HANDLER(kOnCuda, OnCuda,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cuda::Stream>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("instruction_set"));

}  // namespace

Target AdamWTarget(bool cuda) { return {"shunter_adamw", cuda ? kOnCuda : kOnCpu}; }

}  // namespace shunter
