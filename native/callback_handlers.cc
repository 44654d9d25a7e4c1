// Handlers for calls and taps. Operands and results past those that the callback declares are tokens, or values
// that pass through to order the call among others; they are never touched.
#include <algorithm>
#include <memory>
#include <utility>

#include "call.h"
#include "handlers.h"
#include "tap.h"

namespace shunter {
namespace {

// Ties a callback's life to the executable's. The CUDA plugin has a registry of types of its own.
template <bool kCuda>
struct Site {
  static inline ffi::TypeId id = {};
  static constexpr ffi::TypeInfo info = ffi::MakeTypeInfo<Site>();

  std::shared_ptr<Callback> callback;
};

template <bool kCuda>
ffi::ErrorOr<std::unique_ptr<Site<kCuda>>> Instantiate(int64_t id) {
  std::shared_ptr<Callback> callback = Callback::Find(id);
  if (!callback) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "This program calls a Python function that this process does not have. A program with host callbacks "
        "cannot be loaded from a file: lower it again."));
  }
  return std::make_unique<Site<kCuda>>(Site<kCuda>{std::move(callback)});
}

template <typename Get>
Buffers Gather(size_t count, Get get) {
  Buffers buffers;
  for (size_t i = 0; i < count; ++i) {
    ffi::AnyBuffer buffer = get(i);
    buffers.bytes.push_back({buffer.untyped_data(), buffer.size_bytes()});
    buffers.shapes.emplace_back(buffer.dimensions().begin(), buffer.dimensions().end());
  }
  return buffers;
}

template <bool kCuda, bool kTap>
ffi::Error Execute(cuda::Stream stream, Site<kCuda>* site, int32_t device, ffi::RunId run,
                   ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return Guarded([&] {
    const Callback& callback = *site->callback;
    if (std::ranges::count(callback.muted_devices, device) > 0) return;
    const Link link = kCuda ? Link(stream) : Link();
    Buffers arguments = Gather(callback.argument_dtypes.size(), [&](size_t i) { return Operand(operands, i); });
    if (kTap) return Tap::Send(link, device, site->callback, arguments.bytes, std::move(arguments.shapes));
    Buffers outputs = Gather(callback.result_count, [&](size_t i) { return Result(results, i); });
    Call(link, callback, arguments, outputs, device, run.run_id);
  });
}

template <bool kTap>
ffi::Error ExecuteOnCpu(Site<false>* site, int32_t device, ffi::RunId run, ffi::RemainingArgs operands,
                        ffi::RemainingRets results) {
  return Execute<false, kTap>(nullptr, site, device, run, operands, results);
}

template <bool kCuda>
auto Binding() {
  auto finish = [](auto start) {
    return std::move(start)
        .template Ctx<ffi::State<Site<kCuda>>>()
        .template Ctx<ffi::DeviceOrdinal>()
        .template Ctx<ffi::RunId>()
        .RemainingArgs()
        .RemainingRets();
  };
  if constexpr (kCuda) {
    return finish(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>());
  } else {
    return finish(ffi::Ffi::Bind());
  }
}

ffi::Error DoNothing(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER(kCpuSite, Instantiate<false>, ffi::Ffi::BindInstantiate().Attr<int64_t>("id"));
XLA_FFI_DEFINE_HANDLER(kCudaSite, Instantiate<true>, ffi::Ffi::BindInstantiate().Attr<int64_t>("id"));
XLA_FFI_DEFINE_HANDLER(kCpuCall, ExecuteOnCpu<false>, Binding<false>());
XLA_FFI_DEFINE_HANDLER(kCpuTap, ExecuteOnCpu<true>, Binding<false>());
XLA_FFI_DEFINE_HANDLER(kCudaCall, (Execute<true, false>), Binding<true>());
XLA_FFI_DEFINE_HANDLER(kCudaTap, (Execute<true, true>), Binding<true>());
XLA_FFI_DEFINE_HANDLER(kOrder, DoNothing, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

std::vector<Target> CallbackTargets(bool cuda) {
  XLA_FFI_Handler* site = cuda ? kCudaSite : kCpuSite;
  return {{"shunter_call", cuda ? kCudaCall : kCpuCall, site},
          {"shunter_tap", cuda ? kCudaTap : kCpuTap, site},
          {"shunter_order", kOrder}};
}

StateType CallbackStateType(bool cuda) {
  if (cuda) return {&Site<true>::id, &Site<true>::info};
  return {&Site<false>::id, &Site<false>::info};
}

}  // namespace shunter
