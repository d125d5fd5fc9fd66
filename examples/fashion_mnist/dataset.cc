#include "examples/fashion_mnist/dataset.h"

#include <endian.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"

namespace fashion_mnist {
namespace {

constexpr uint32_t kMaxItems = 1'000'000;

struct Files {
  const char* images;
  const char* labels;
};
constexpr Files kTrainFiles = {"train-images-idx3-ubyte", "train-labels-idx1-ubyte"};
constexpr Files kTestFiles = {"t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"};

absl::StatusOr<std::string> Find(const std::string& folder, const char* name) {
  for (const char* suffix : {"", ".gz"}) {
    std::string path = absl::StrCat(folder, "/", name, suffix);
    if (access(path.c_str(), R_OK) == 0) return path;
  }
  return absl::NotFoundError(
      absl::StrCat("the data folder ", folder, " has no readable ", name,
                   ".gz; install Debian's dataset-fashion-mnist, or give --data the right folder"));
}

// An IDX file of bytes: a magic number, the count of items, the sides of one, and then the items.
absl::StatusOr<std::vector<uint8_t>> ReadIdx(const std::string& folder, const char* name,
                                             const std::vector<uint32_t>& sides) {
  const absl::StatusOr<std::string> path = Find(folder, name);
  if (!path.ok()) return path.status();
  const auto bad = [&](const char* why) {
    return absl::DataLossError(absl::StrCat(*path, " ", why));
  };
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path->c_str(), "rb"), gzclose);
  if (file == nullptr) return bad("cannot be opened");
  const auto next_number = [&file] {
    uint32_t number = 0;
    return gzfread(&number, sizeof(number), 1, file.get()) == 1 ? be32toh(number) : 0;
  };

  if (next_number() != 0x801 + sides.size()) return bad("is not the IDX file that its name says");
  size_t bytes = next_number();
  if (bytes == 0 || bytes > kMaxItems) return bad("must hold from 1 to 1,000,000 items");
  for (const uint32_t side : sides) {
    if (next_number() != side) return bad("does not hold pictures of 28 x 28");
    bytes *= side;
  }
  std::vector<uint8_t> items(bytes);
  // Reading past the end makes zlib verify the checksum.
  const bool whole = gzfread(items.data(), bytes, 1, file.get()) == 1 && gzgetc(file.get()) == -1;
  int error = Z_OK;
  gzerror(file.get(), &error);
  if (!whole || error != Z_OK) return bad("is cut short or damaged");
  return items;
}

absl::StatusOr<Images> LoadImages(const std::string& folder, const Files& files) {
  absl::StatusOr<std::vector<uint8_t>> pixels = ReadIdx(folder, files.images, {kSide, kSide});
  if (!pixels.ok()) return pixels.status();
  absl::StatusOr<std::vector<uint8_t>> labels = ReadIdx(folder, files.labels, {});
  if (!labels.ok()) return labels.status();
  if (pixels->size() != labels->size() * kPixels || std::ranges::max(*labels) >= kClasses) {
    return absl::DataLossError(
        absl::StrCat("in ", folder, ", ", files.labels, " has ", labels->size(),
                     " labels; it must have one from 0 to 9 for each of the ",
                     pixels->size() / kPixels, " pictures"));
  }
  return Images{.pixels = *std::move(pixels), .labels = *std::move(labels)};
}

}  // namespace

absl::Status CheckFolder(const std::string& folder) {
  absl::Status status;
  for (const Files& files : {kTrainFiles, kTestFiles}) {
    for (const char* name : {files.images, files.labels}) {
      status.Update(Find(folder, name).status());
    }
  }
  return status;
}

absl::StatusOr<Dataset> LoadDataset(const std::string& folder) {
  absl::StatusOr<Images> train = LoadImages(folder, kTrainFiles);
  if (!train.ok()) return train.status();
  absl::StatusOr<Images> test = LoadImages(folder, kTestFiles);
  if (!test.ok()) return test.status();
  return Dataset{.train = *std::move(train), .test = *std::move(test)};
}

}  // namespace fashion_mnist
