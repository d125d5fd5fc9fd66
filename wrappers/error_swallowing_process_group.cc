#include "stayline/error_swallowing_process_group.h"

#include <utility>

#include "base/status.h"
#include "group/promise.h"

namespace stayline {
namespace {

// Every group already keeps its first error in status() and fails at once thereafter, so all that
// is left to do here is to hide that from the Work.
class ErrorSwallowing final : public ErrorSwallowingProcessGroup {
 public:
  explicit ErrorSwallowing(std::shared_ptr<ProcessGroup> inner) : inner_(std::move(inner)) {}

  std::string handle() const override { return inner_->handle(); }

  absl::Status Configure(const ConfigureOptions& options) override {
    return inner_->Configure(options);
  }

  Work Submit(Operation operation) override {
    return Then(inner_->Submit(std::move(operation)), [](const absl::Status& result) {
      return IsMisuse(result) ? result : absl::OkStatus();
    });
  }

  void Abort(const std::string& reason) override { inner_->Abort(reason); }
  absl::Status status() const override { return inner_->status(); }
  Rank rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }

 private:
  const std::shared_ptr<ProcessGroup> inner_;
};

}  // namespace

std::shared_ptr<ErrorSwallowingProcessGroup> ErrorSwallowingProcessGroup::Create(
    std::shared_ptr<ProcessGroup> inner) {
  return std::make_shared<ErrorSwallowing>(std::move(inner));
}

}  // namespace stayline
