// One plain loop, which the compiler vectorises once for each instruction set. It is bound by memory: with f32
// gradients and weights it moves 28 bytes for each parameter.
#include "adamw.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "workers.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define SHUNTER_INLINE [[gnu::always_inline]] inline

namespace shunter {
namespace {

constexpr size_t kGrain = size_t{1} << 16;

// The hardware's prefetcher stops at each 4 KiB page, so the loop asks for lines ahead of itself.
constexpr size_t kStride = 64;
constexpr size_t kLookAhead = 512;

using BF16 = uint16_t;
struct Nothing {};

SHUNTER_INLINE float Widen(float value) { return value; }
SHUNTER_INLINE float Widen(BF16 value) { return std::bit_cast<float>(uint32_t{value} << 16); }

SHUNTER_INLINE void Store(float& slot, float value) { slot = value; }
SHUNTER_INLINE void Store(BF16& slot, float value) {
  uint32_t bits = std::bit_cast<uint32_t>(value);
  uint32_t nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
  slot = (value != value ? 0x7FC00000 : nearest_even) >> 16;
}

SHUNTER_INLINE float Rounded(float value) {
  uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000);
}

// A bf16 parameter follows its master by an f32 update, which cannot reach every value very near zero. Such a
// master moves to the one that it does reach, by less than the rounding error of the step.
SHUNTER_INLINE float Reachable(float before, float after) {
  float parameter = Rounded(before), wanted = Rounded(after);
  float reached = Rounded(parameter + (wanted - parameter));
  return std::fabs(reached - wanted) > 0 ? reached : after;
}

template <bool kHasWeights, typename Gradient, typename Out>
SHUNTER_INLINE void Step(const AdamWScalars s, const Gradient* __restrict gradient, float* __restrict mu,
                         float* __restrict nu, float* __restrict weights, Out* __restrict out, size_t begin,
                         size_t count) {
  for (size_t offset = 0; offset < count; ++offset) {
    size_t i = begin + offset;
    float g = Widen(gradient[i]);
    float m = mu[i] = s.b1 * mu[i] + s.one_minus_b1 * g;
    float v = nu[i] = s.b2 * nu[i] + s.one_minus_b2 * (g * g);
    float direction =
        (s.moment_scale * m + s.gradient_scale * g) / (std::sqrt(s.variance_scale * v + s.eps_root) + s.eps);
    float result;
    if constexpr (kHasWeights) {
      result = weights[i] - s.learning_rate * (direction + s.weight_decay * weights[i]);
      if constexpr (std::is_same_v<Out, BF16>) result = Reachable(weights[i], result);
      weights[i] = result;
    } else {
      result = -s.learning_rate * direction;
    }
    if constexpr (!std::is_same_v<Out, Nothing>) Store(out[i], result);
  }
}

template <typename T>
SHUNTER_INLINE void Prefetch(const T* array, size_t index) {
  for (size_t i = 0; i < kStride; i += 64 / sizeof(T)) __builtin_prefetch(array + index + i, 0, 2);
}

template <bool kHasWeights, typename Gradient, typename Out>
SHUNTER_INLINE void Sweep(const AdamWScalars& s, const AdamWArrays& a, size_t begin, size_t end) {
  auto* gradient = static_cast<const Gradient*>(a.gradient);
  auto* out = static_cast<Out*>(a.out);
  for (; begin + kStride <= end; begin += kStride) {
    size_t ahead = std::min(begin + kLookAhead, end - kStride);
    Prefetch(gradient, ahead);
    Prefetch(a.mu, ahead);
    Prefetch(a.nu, ahead);
    if constexpr (kHasWeights) Prefetch(a.weights, ahead);
    if constexpr (!std::is_same_v<Out, Nothing>) Prefetch(out, ahead);
    Step<kHasWeights>(s, gradient, a.mu, a.nu, a.weights, out, begin, kStride);
  }
  Step<kHasWeights>(s, gradient, a.mu, a.nu, a.weights, out, begin, end - begin);
}

template <bool kHasWeights, typename Gradient>
SHUNTER_INLINE void ChooseOut(const AdamWScalars& s, const AdamWArrays& a, size_t begin, size_t end) {
  if (a.out_format == Format::kF32) return Sweep<kHasWeights, Gradient, float>(s, a, begin, end);
  if (a.out_format == Format::kBF16) return Sweep<kHasWeights, Gradient, BF16>(s, a, begin, end);
  Sweep<kHasWeights, Gradient, Nothing>(s, a, begin, end);
}

SHUNTER_INLINE void Choose(const AdamWScalars& s, const AdamWArrays& a, size_t begin, size_t end) {
  bool wide = a.gradient_format == Format::kF32;
  if (a.weights != nullptr) {
    wide ? ChooseOut<true, float>(s, a, begin, end) : ChooseOut<true, BF16>(s, a, begin, end);
  } else {
    wide ? ChooseOut<false, float>(s, a, begin, end) : ChooseOut<false, BF16>(s, a, begin, end);
  }
}

void Portable(const AdamWScalars& s, const AdamWArrays& a, size_t begin, size_t end) { Choose(s, a, begin, end); }

#if defined(__x86_64__)
[[gnu::target("avx2")]] void Avx2(const AdamWScalars& s, const AdamWArrays& a, size_t begin, size_t end) {
  Choose(s, a, begin, end);
}

[[gnu::target("avx512f,avx512bw,avx512vl")]] void Avx512(const AdamWScalars& s, const AdamWArrays& a,
                                                          size_t begin, size_t end) {
  Choose(s, a, begin, end);
}

// The moments of unused weights decay into subnormals, which are many times slower. XLA flushes them too.
struct FlushSubnormals {
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
  const unsigned saved = _mm_getcsr();
};
#else
struct FlushSubnormals {};
#endif

struct Path {
  std::string_view name;
  void (*run)(const AdamWScalars&, const AdamWArrays&, size_t, size_t);
};

std::vector<Path> Paths() {
  std::vector<Path> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) paths.push_back({"avx512", Avx512});
  if (__builtin_cpu_supports("avx2")) paths.push_back({"avx2", Avx2});
#endif
  paths.push_back({"portable", Portable});
  return paths;
}

}  // namespace

std::vector<std::string_view> InstructionSets() {
  std::vector<std::string_view> names;
  for (const Path& path : Paths()) names.push_back(path.name);
  return names;
}

void AdamW(const AdamWScalars& scalars, const AdamWArrays& arrays, std::string_view instruction_set) {
  for (const Path& path : Paths()) {
    if (!instruction_set.empty() && path.name != instruction_set) continue;
    return Workers::Shared().For(arrays.count, kGrain, [&](size_t begin, size_t end) {
      [[maybe_unused]] FlushSubnormals flush;
      path.run(scalars, arrays, begin, end);
    });
  }
  throw std::invalid_argument("This processor cannot run " + std::string(instruction_set) + ".");
}

}  // namespace shunter
