// AdamW in one pass over memory.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace shunter {

// The order is that of the vector which runtime/host/adamw.py builds.
struct AdamWScalars {
  float b1;
  float one_minus_b1;
  float b2;
  float one_minus_b2;
  float moment_scale;    // The step's numerator is moment_scale * mu + gradient_scale * gradient,
  float gradient_scale;  // which covers bias correction and Nesterov momentum.
  float variance_scale;
  float eps;
  float eps_root;
  float learning_rate;
  float weight_decay;
};

enum class Format { kNone, kF32, kBF16 };

struct AdamWArrays {
  size_t count;
  const void* gradient;
  Format gradient_format;
  float* mu;
  float* nu;
  float* weights;  // With weights, `out` gets their new values. Without, it gets the update, less the decay.
  void* out;
  Format out_format;
};

// The instruction sets that this processor can run, fastest first. The last is "portable".
std::vector<std::string_view> InstructionSets();

// Runs on the shared workers. An empty `instruction_set` takes the fastest.
void AdamW(const AdamWScalars& scalars, const AdamWArrays& arrays, std::string_view instruction_set);

}  // namespace shunter
