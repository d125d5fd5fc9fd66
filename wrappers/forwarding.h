// The base of the wrappers, so that none of them can miss a method of ProcessGroup.

#ifndef STAYLINE_WRAPPERS_FORWARDING_H_
#define STAYLINE_WRAPPERS_FORWARDING_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "stayline/process_group.h"

namespace stayline {

// A kind of ProcessGroup that passes every call on to another. Wrappers override what they change.
template <typename Interface>
class Forwarding : public Interface {
 public:
  explicit Forwarding(std::shared_ptr<ProcessGroup> inner) : inner_(std::move(inner)) {}

  std::string handle() const override { return inner_->handle(); }
  absl::Status Configure(const ConfigureOptions& options) override {
    return inner_->Configure(options);
  }
  absl::Status UseGpu(int index) override { return inner_->UseGpu(index); }
  std::optional<int> nccl_gpu() const override { return inner_->nccl_gpu(); }
  Work Submit(Operation operation) override { return inner_->Submit(std::move(operation)); }
  void Abort(const std::string& reason) override { inner_->Abort(reason); }
  absl::Status status() const override { return inner_->status(); }
  std::string FlightRecord() const override { return inner_->FlightRecord(); }
  Rank rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }

 private:
  const std::shared_ptr<ProcessGroup> inner_;
};

}  // namespace stayline

#endif  // STAYLINE_WRAPPERS_FORWARDING_H_
