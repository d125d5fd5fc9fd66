#include "stayline/managed_process_group.h"

#include <utility>

#include "base/status.h"

namespace stayline {
namespace {

class Managed final : public ManagedProcessGroup {
 public:
  explicit Managed(Manager& manager) : manager_(manager) {}

  std::string handle() const override { return ""; }

  absl::Status Configure(const ConfigureOptions& /*options*/) override {
    return Error(kUnsupported, "a managed group follows its Manager, and cannot be configured");
  }

  Work Submit(Operation operation) override { return manager_.Submit(std::move(operation)); }
  void Abort(const std::string& reason) override { manager_.ReportError(Error(kAborted, reason)); }
  absl::Status status() const override { return manager_.step_status(); }
  std::string FlightRecord() const override { return manager_.FlightRecord(); }
  Rank rank() const override { return manager_.step().rank; }
  int size() const override { return static_cast<int>(manager_.step().members.size()); }

 private:
  Manager& manager_;
};

}  // namespace

std::shared_ptr<ManagedProcessGroup> ManagedProcessGroup::Create(Manager& manager) {
  return std::make_shared<Managed>(manager);
}

}  // namespace stayline
