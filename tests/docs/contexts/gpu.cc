// A gradient on a GPU, for the GPU guide's all-reduce.

#include <cstdint>
#include <string>
#include <vector>

#include "stayline/stayline.h"

using namespace stayline;

void Reduce(const std::vector<std::string>& handles, float* grads, int64_t count, void* stream) {
  // <all_reduce>
}
