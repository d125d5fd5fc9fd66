// stayline/buffer.h, operation.h and work.h.

#include "python/bindings/operation.h"

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "nanobind/ndarray.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/vector.h"

namespace stayline::python {
namespace {

using nb::literals::operator""_a;

template <typename... Candidates>
DType Among(nb::dlpack::dtype type) {
  DType found = DType::kRaw;
  ((found = type == nb::dtype<Candidates>() ? DTypeOf<Candidates>() : found), ...);
  return found;
}

DType DTypeFrom(nb::dlpack::dtype type) {
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (code == nb::dlpack::dtype_code::Float && type.bits == 16) return DType::kFloat16;
  if (code == nb::dlpack::dtype_code::Bfloat) return DType::kBFloat16;
  return Among<float, double, bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
               uint64_t>(type);
}

// The capsule is of a contiguous tensor. It stays unconsumed, and so goes on owning that.
OwnedBuffer FromDlpack(const nb::capsule& capsule, uintptr_t stream) {
  const auto& tensor = *static_cast<const nb::dlpack::dltensor*>(capsule.data("dltensor"));
  Buffer view = {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                 .count = 1,
                 .dtype = DTypeFrom(tensor.dtype),
                 .raw_size = tensor.dtype.bits * tensor.dtype.lanes / 8U,
                 .stream = reinterpret_cast<void*>(stream)};  // NOLINT(performance-no-int-to-ptr)
  for (int i = 0; i < tensor.ndim; ++i) view.count *= tensor.shape[i];
  if (tensor.device.device_type == nb::device::cuda::value) {
    view.device = {Device::Kind::kCuda, tensor.device.device_id};
  }
  return {view, Hold(capsule)};
}

using Owners = std::vector<Held>;

Buffer Borrow(const OwnedBuffer* buffer, Owners& owners) {
  if (buffer == nullptr) return {};
  owners.push_back(buffer->owner);
  return buffer->view;
}

PerRank Borrow(const std::vector<OwnedBuffer>& buffers, std::vector<size_t> counts,
               Owners& owners) {
  PerRank parts;
  for (const OwnedBuffer& buffer : buffers) parts.buffers.push_back(Borrow(&buffer, owners));
  parts.counts = std::move(counts);
  return parts;
}

void MakeOperation(Operation* self, OpKind kind, const OwnedBuffer* input,
                   const OwnedBuffer* output, const std::vector<OwnedBuffer>& inputs,
                   const std::vector<OwnedBuffer>& outputs, std::vector<size_t> input_counts,
                   std::vector<size_t> output_counts, int root, int64_t tag) {
  auto owners = std::make_shared<Owners>();
  new (self) Operation{.kind = kind,
                       .input = Borrow(input, *owners),
                       .output = Borrow(output, *owners),
                       .inputs = Borrow(inputs, std::move(input_counts), *owners),
                       .outputs = Borrow(outputs, std::move(output_counts), *owners),
                       .root = Rank(root),
                       .tag = tag,
                       .keep_alive = owners,
                       .stream_ordered = true};
}

// `sender` has one int32.
Operation RecvFromAny(const OwnedBuffer& output, const OwnedBuffer& sender, int64_t tag) {
  static_assert(sizeof(Rank) == sizeof(int32_t));
  Operation operation =
      Operation::RecvFromAny(output.view, static_cast<Rank*>(sender.view.data), tag);
  operation.keep_alive = std::make_shared<Owners>(Owners{output.owner, sender.owner});
  return operation;
}

nb::object Wait(const PendingWork& self, std::optional<absl::Duration> timeout,
                std::optional<uintptr_t> stream) {
  if (self.work.done()) return ExceptionOf(self.work.Wait());
  return ExceptionOf(Blocking(self.give_up, [&] {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (stream.has_value()) return self.work.WaitOnStream(reinterpret_cast<void*>(*stream));
    return self.work.WaitFor(timeout.value_or(absl::InfiniteDuration()));
  }));
}

// Somebody may wait for the callback where no signal reaches, such as in a future of PyTorch's.
void OnDone(const PendingWork& self, nb::callable callback) {
  const nb::capsule interruptible(new Interruptible(self.give_up), [](void* done) noexcept {
    delete static_cast<Interruptible*>(done);
  });
  self.work.OnDone([held = Hold(nb::make_tuple(std::move(callback), interruptible))](
                       const absl::Status&) mutable {
    Post([held = std::move(held)] { nb::handle(held.get())[0](); });
  });
}

}  // namespace

PendingWork Submit(Operation& operation, const GiveUp& give_up,
                   const std::function<Work(Operation)>& submit) {
  if (!operation.blocking) return {Unlocked([&] { return submit(std::move(operation)); }), give_up};
  return {Blocking(give_up, [&] { return Work(submit(std::move(operation)).Wait()); })};
}

void BindOperation(nb::module_& module) {
  nb::class_<OwnedBuffer>(module, "Buffer").def_static("from_dlpack", FromDlpack);

  nb::enum_<ReduceOp> reduce_op(module, "ReduceOp");
  for (const auto& [name, op] : {std::pair("SUM", ReduceOp::kSum),
                                 {"AVG", ReduceOp::kAvg},
                                 {"PRODUCT", ReduceOp::kProduct},
                                 {"MIN", ReduceOp::kMin},
                                 {"MAX", ReduceOp::kMax},
                                 {"BAND", ReduceOp::kBitAnd},
                                 {"BOR", ReduceOp::kBitOr},
                                 {"BXOR", ReduceOp::kBitXor},
                                 {"PREMUL_SUM", ReduceOp::kPremulSum}}) {
    reduce_op.value(name, op);
  }
  nb::enum_<OpKind> kinds(module, "Kind");
  for (uint8_t kind = 0; kind <= static_cast<uint8_t>(OpKind::kBatch); ++kind) {
    kinds.value(Name(OpKind{kind}), OpKind{kind});
  }

  const nb::tuple none;
  nb::class_<Operation>(module, "Operation")
      .def("__init__", MakeOperation, "kind"_a, "input"_a = nb::none(), "output"_a = nb::none(),
           "inputs"_a = none, "outputs"_a = none, "input_counts"_a = none, "output_counts"_a = none,
           "root"_a = 0, "tag"_a = 0)
      .def_static("batch", Operation::Batch)
      .def_static("recv_from_any", RecvFromAny)
      .def_rw("reduce_op", &Operation::reduce_op)
      .def_rw("scale", &Operation::scale)
      .def_rw("weight", &Operation::weight)
      .def_rw("blocking", &Operation::blocking)
      .def_rw("quantized", &Operation::quantized)
      .def("set_timeout", [](Operation& self, absl::Duration timeout) { self.timeout = timeout; });

  nb::class_<PendingWork>(module, "Work")
      .def("done", [](const PendingWork& self) { return self.work.done(); })
      .def("wait", Wait, "timeout"_a = nb::none(), "stream"_a = nb::none())
      .def("on_done", OnDone);
}

}  // namespace stayline::python
