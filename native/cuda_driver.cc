#include "cuda_driver.h"

#include <dlfcn.h>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace shunter::cuda {
namespace {

std::string Describe(int status, const char* function) {
  const char* text = nullptr;
  if (driver().GetErrorString.unchecked(status, &text) != kSuccess) text = "unknown error";
  return std::string(function) + " failed: " + text + " (CUDA status " + std::to_string(status) + ")";
}

}  // namespace

void* FindSymbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error("Cannot open libcuda.so.1. Install the NVIDIA driver.");
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("The NVIDIA driver lacks ") + name + ". Update it.");
  return symbol;
}

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void Check(int status, const char* function) {
  if (status != kSuccess) throw std::runtime_error(Describe(status, function));
}

void Report(int status, const char* function) noexcept {
  if (status != kSuccess) std::fprintf(stderr, "shunter: %s\n", Describe(status, function).c_str());
}

ContextScope::~ContextScope() {
  Context popped = nullptr;
  Report(driver().CtxPopCurrent.unchecked(&popped), "cuCtxPopCurrent");
}

}  // namespace shunter::cuda
