// Buffers and a group, for the fragments of the collectives' reference.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "stayline/stayline.h"

using namespace stayline;

extern std::vector<float> values, own, all;

std::vector<std::string> ExchangeSomehow(const std::string& handle);

void Group() {
  // <group>
}

void Quantized(ProcessGroup* group) {
  // <quantized>
}

void Faults() {
  // <faults>
}

void Baby(int64_t count, absl::Status status) {
  // <baby>
}

void Numbers(const std::shared_ptr<ProcessGroup>& group, double own_mean_loss, int64_t own_samples,
             int64_t own_tokens) {
  // <metrics>
}
