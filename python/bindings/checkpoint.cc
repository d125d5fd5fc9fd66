#include "python/bindings/checkpoint.h"

#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status.h"
#include "checkpoint/run_folder.h"
#include "checkpoint/shard_files.h"
#include "device/memory.h"
#include "nanobind/stl/shared_ptr.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "python/bindings/operation.h"

namespace stayline::python {
namespace {

using checkpoint::ShardFile;

// Nothing that comes from a file, or names one, need be UTF-8.
nb::bytes AsPythonBytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// Each one's index, counted on from `index`, its name, its dtype and its size.
nb::list BuffersOf(const State& state, size_t& index) {
  nb::list buffers;
  for (const StateBuffer& entry : state.buffers) {
    buffers.append(std::tuple(index++, AsPythonBytes(entry.name), Name(entry.buffer.dtype),
                              entry.buffer.bytes()));
  }
  return buffers;
}

nb::list PiecesOf(const ShardFile& file) {
  nb::list pieces;
  size_t index = 0;
  for (const heal::Piece& piece : file.reader.manifest().pieces) {
    pieces.append(std::tuple(AsPythonBytes(piece.name), AsPythonBytes(piece.signature),
                             AsPythonBytes(piece.state.metadata), BuffersOf(piece.state, index)));
  }
  return pieces;
}

}  // namespace

void BindCheckpoint(nb::module_& module) {
  nb::class_<ShardFile>(module, "ShardFile")
      .def_prop_ro("path", [](const ShardFile& self) { return AsPythonBytes(self.path); })
      .def_prop_ro("job",
                   [](const ShardFile& self) { return AsPythonBytes(self.reader.owner().job); })
      .def_prop_ro(
          "step", [](const ShardFile& self) { return self.reader.manifest().version.step.value(); })
      .def("pieces", PiecesOf)
      .def("read", [](const ShardFile& self, size_t index, const OwnedBuffer& target) {
        const auto read = [&] { return self.reader.Read(index, MemoryOf(target.view)); };
        Check(Annotate(Unlocked(read), self.path));
      });

  nb::class_<SavedState>(module, "SavedState")
      .def("piece",
           [](const SavedState& self) {
             size_t index = 0;
             return std::tuple(AsPythonBytes(self.signature), AsPythonBytes(self.state.metadata),
                               BuffersOf(self.state, index));
           })
      .def("read", [](const SavedState& self, size_t index, const OwnedBuffer& target) {
        Check(Unlocked([&] { return self.read(index, target.view); }));
      });

  module.def("run_folder", [](const std::string& job, const std::string& run_id) {
    return AsPythonBytes(checkpoint::OwnRunFolder(job, run_id));
  });

  module.def("open_shard_files", [](const nb::bytes& path) {
    const std::string text(path.c_str(), path.size());
    std::vector<std::shared_ptr<ShardFile>> files;
    for (ShardFile& file : Check(Unlocked([&] { return checkpoint::OpenShardFiles(text); }))) {
      files.push_back(std::make_shared<ShardFile>(std::move(file)));
    }
    return files;
  });
}

}  // namespace stayline::python
