// Fashion-MNIST (Zalando Research): 28 x 28 grey pictures of ten kinds of clothing, in IDX files.

#ifndef STAYLINE_EXAMPLES_FASHION_MNIST_DATASET_H_
#define STAYLINE_EXAMPLES_FASHION_MNIST_DATASET_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace fashion_mnist {

inline constexpr int kSide = 28;
inline constexpr int kPixels = kSide * kSide;
inline constexpr int kClasses = 10;

// Where Debian's dataset-fashion-mnist puts it.
inline constexpr const char* kDefaultFolder = "/usr/share/datasets/fashion-mnist";

struct Images {
  std::vector<uint8_t> pixels;
  std::vector<uint8_t> labels;

  int64_t size() const { return std::ssize(labels); }
  std::span<const uint8_t> image(int64_t index) const {
    return std::span(pixels).subspan(index * kPixels, kPixels);
  }
};

struct Dataset {
  Images train;
  Images test;
};

// Quickly checks that the four files are there, gzipped or not.
absl::Status CheckFolder(const std::string& folder);

absl::StatusOr<Dataset> LoadDataset(const std::string& folder);

}  // namespace fashion_mnist

#endif  // STAYLINE_EXAMPLES_FASHION_MNIST_DATASET_H_
