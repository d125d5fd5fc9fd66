// Healing manifests and checkpoints.

#include <sys/mman.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/str_cat.h"

#include "base/fd.h"
#include "base/random.h"
#include "checkpoint/file.h"
#include "checkpoint/shard_files.h"
#include "heal/capture.h"
#include "heal/registry.h"
#include "heal/transfer.h"
#include "tests/fuzz/input.h"

namespace stayline::fuzz {
namespace {

const checkpoint::Owner kOwner = {"job"};

struct Model {
  explicit Model(int fill) : weights(5, fill), counts(3, fill) {
    registry.AddBuffer("weights", Buffer::Of(weights), StateKind::kReplicated).IgnoreError();
    registry.AddBuffer("counts", Buffer::Of(counts), StateKind::kCopied).IgnoreError();
  }

  heal::Snapshot Capture() const {
    return heal::StateCapture(registry).Whole({Step(7), {1, 2}}).value();
  }

  std::vector<int32_t> weights;
  std::vector<int64_t> counts;
  heal::Registry registry;
};

void FuzzManifest(FuzzedDataProvider& input) {
  const Model model(1);
  const auto manifest = heal::DecodeManifest(Spoil(input, heal::EncodeManifest(model.Capture())));
  if (!manifest.ok() || !model.registry.CheckFits(*manifest, {"peer"}).ok()) return;
  const std::vector<StateBuffer> targets = model.registry.Allocate(*manifest).value().Buffers();
  const std::vector<StateBuffer> incoming = manifest->Buffers();
  Require(targets.size() == 2 && incoming.size() == 2, "a manifest that fits has each buffer once");
  for (size_t i = 0; i < targets.size(); ++i) {
    Require(targets[i].buffer.bytes() == incoming[i].buffer.bytes(), "and each is of its size");
  }
}

std::string ValidCheckpoint() {
  Model model(1);
  const heal::Snapshot snapshot = model.Capture();
  std::string bytes;
  const auto put = [&bytes](Bytes next) {
    bytes.append(reinterpret_cast<const char*>(next.data()), next.size());
    return absl::OkStatus();
  };
  Require(checkpoint::Encoder::For(kOwner, snapshot).value().Encode(put).ok(), "it is encoded");
  return bytes;
}

// A header that is spoilt and then sealed anew gets past its checksum.
std::string SpoilHeader(FuzzedDataProvider& input, const std::string& valid) {
  constexpr size_t kPreamble = 16;
  heal::ChunkHeader chunk_header;
  valid.copy(reinterpret_cast<char*>(&chunk_header), sizeof(chunk_header), kPreamble);
  const std::string header =
      Spoil(input, valid.substr(kPreamble + sizeof(chunk_header), chunk_header.size));
  const heal::ChunkHeader fresh = heal::ChunkHeader::Of(BytesOf(header));
  std::string preamble = valid.substr(0, kPreamble);
  if (input.ConsumeBool()) preamble.replace(8, 5, "\x02\0\0\0\xfd", 5);  // Format 2.
  return preamble + std::string(reinterpret_cast<const char*>(&fresh), sizeof(fresh)) + header +
         valid.substr(kPreamble + sizeof(chunk_header) + chunk_header.size);
}

void FuzzCheckpoint(FuzzedDataProvider& input) {
  static const std::string kValid = ValidCheckpoint();
  const Fd file(memfd_create("checkpoint", MFD_CLOEXEC));
  const std::string path = absl::StrCat("/proc/self/fd/", file.get());
  std::ofstream(path) << (input.ConsumeBool() ? SpoilHeader(input, kValid) : Spoil(input, kValid));

  // As a reader with no job does, which allocates whatever the header says.
  if (const auto files = checkpoint::OpenShardFiles(path); files.ok()) {
    const checkpoint::Reader& alone = files->front().reader;
    const std::vector<StateBuffer> buffers = alone.manifest().Buffers();
    for (size_t i = 0; i < buffers.size(); ++i) {
      Require(buffers[i].buffer.bytes() < std::filesystem::file_size(path),
              "a buffer is in its file");
      std::vector<std::byte> bytes(buffers[i].buffer.bytes());
      alone.Read(i, bytes).IgnoreError();
    }
  }

  const Model model(0);
  const auto reader = checkpoint::Reader::Open(path, kOwner);
  if (!reader.ok() || !reader->Verify([] {}).ok() ||
      !model.registry.CheckFits(reader->manifest(), {"file"}).ok()) {
    return;
  }
  const heal::Snapshot targets = model.registry.Allocate(reader->manifest()).value();
  Require(reader->Into(targets.Buffers(), [] {}).ok(), "a file that is whole loads");
  Require(model.weights == Model(1).weights && model.counts == Model(1).counts,
          "what loads is what was saved");
}

}  // namespace
}  // namespace stayline::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  (input.ConsumeBool() ? stayline::fuzz::FuzzCheckpoint : stayline::fuzz::FuzzManifest)(input);
  return 0;
}
