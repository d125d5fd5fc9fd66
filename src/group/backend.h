// What a backend implements.

#ifndef STAYLINE_GROUP_BACKEND_H_
#define STAYLINE_GROUP_BACKEND_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "stayline/process_group.h"

namespace stayline {

// One fixed membership. It never recovers from an error; it is replaced. Thread-safe, and otherwise
// as described in ProcessGroup.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual Work Submit(Operation operation) = 0;
  virtual void Abort(const std::string& reason) = 0;
  virtual absl::Status status() const = 0;
  virtual std::string FlightRecord() const = 0;
  virtual Rank rank() const = 0;
  virtual int size() const = 0;
};

// Makes communicators, and owns what outlasts them: the listener behind the handle.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const std::string& handle() const = 0;

  // Returns when all ranks have connected. One thread at a time.
  virtual absl::StatusOr<std::unique_ptr<Communicator>> Connect(
      const ConfigureOptions& options) = 0;
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_BACKEND_H_
