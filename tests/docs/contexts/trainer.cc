// The state and the functions that the C++ guide leaves to its reader.

#include <cstdint>
#include <iostream>
#include <span>
#include <vector>

#include "stayline/stayline.h"

extern std::vector<float> weights, momentum, sums, grads;
extern int64_t total_steps, test_size;

void Zero(std::span<float> values);
void AddGradients(std::span<const int64_t> indices, std::span<float> values);
void Apply(std::span<const float> gradients, double rate);
double LearningRate(stayline::Step step);
int64_t CountCorrect(stayline::IndexRange samples);

// <program>

void Validate(stayline::Manager* manager) {
  // <validation>
}
