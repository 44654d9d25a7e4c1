// The few CUDA driver functions that the handlers need, found at run time: building needs no toolkit.
#pragma once

#include <cstddef>

namespace shunter::cuda {

// The driver's own names, so that the types agree with XLA's `PlatformStream` and with cuda.h.
using Context = struct CUctx_st*;
using Event = struct CUevent_st*;
using Stream = struct CUstream_st*;

inline constexpr int kSuccess = 0;
inline constexpr int kNotReady = 600;
inline constexpr unsigned kHostAllocPortable = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kPointerMemoryType = 2;
inline constexpr unsigned kMemoryTypeHost = 1;

// Throws std::runtime_error with the driver's words, unless `status` is a success.
void Check(int status, const char* function);

// Calling it checks its status.
template <typename... Arguments>
struct Function {
  const char* name;
  int (*unchecked)(Arguments...);

  Function(const char* symbol);
  void operator()(Arguments... arguments) const { Check(unchecked(arguments...), name); }
};

void* FindSymbol(const char* name);

template <typename... Arguments>
Function<Arguments...>::Function(const char* symbol)
    : name(symbol), unchecked(reinterpret_cast<int (*)(Arguments...)>(FindSymbol(symbol))) {}

// Device addresses are written as pointers: under unified addressing they are interchangeable.
struct Driver {
  Function<Context*> CtxPopCurrent{"cuCtxPopCurrent_v2"};
  Function<Context> CtxPushCurrent{"cuCtxPushCurrent_v2"};
  Function<Event*, unsigned> EventCreate{"cuEventCreate"};
  Function<Event> EventDestroy{"cuEventDestroy_v2"};
  Function<Event> EventQuery{"cuEventQuery"};
  Function<Event, Stream> EventRecord{"cuEventRecord"};
  Function<Event> EventSynchronize{"cuEventSynchronize"};
  Function<int, const char**> GetErrorString{"cuGetErrorString"};
  Function<void**, size_t> MemAlloc{"cuMemAlloc_v2"};
  Function<void*> MemFree{"cuMemFree_v2"};
  Function<void*> MemFreeHost{"cuMemFreeHost"};
  Function<void**, size_t, unsigned> MemHostAlloc{"cuMemHostAlloc"};
  Function<void*, const void*, size_t, Stream> MemcpyAsync{"cuMemcpyAsync"};
  Function<void*, int, const void*> PointerGetAttribute{"cuPointerGetAttribute"};
  Function<Stream*, unsigned> StreamCreate{"cuStreamCreate"};
  Function<Stream, Context*> StreamGetCtx{"cuStreamGetCtx"};
  Function<Stream> StreamSynchronize{"cuStreamSynchronize"};
  Function<Stream, Event, unsigned> StreamWaitEvent{"cuStreamWaitEvent"};
};

// Opens the driver on first use.
const Driver& driver();

// For destructors, which cannot throw: prints a failure.
void Report(int status, const char* function) noexcept;

// Makes a context current on this thread while it lives.
class ContextScope {
 public:
  explicit ContextScope(Context context) { driver().CtxPushCurrent(context); }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();
};

// An event of the context that is current when it is made.
class OwnedEvent {
 public:
  OwnedEvent() { driver().EventCreate(&event_, kEventDisableTiming); }
  OwnedEvent(const OwnedEvent&) = delete;
  ~OwnedEvent() { Report(driver().EventDestroy.unchecked(event_), "cuEventDestroy"); }

  void Record(Stream stream) { driver().EventRecord(event_, stream); }
  void HoldBack(Stream stream) { driver().StreamWaitEvent(stream, event_, 0); }
  void Wait() { driver().EventSynchronize(event_); }

  // Also true after a fault on the device, which `Wait` then throws.
  bool Settled() { return driver().EventQuery.unchecked(event_) != kNotReady; }

 private:
  Event event_ = nullptr;
};

}  // namespace shunter::cuda
