#ifndef STAYLINE_TESTS_SUPPORT_MIRROR_H_
#define STAYLINE_TESTS_SUPPORT_MIRROR_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "device/gpu.h"
#include "device/memory.h"
#include "heal/staging.h"
#include "stayline/buffer.h"

namespace stayline::test {

// Host memory, and a twin of it on a GPU. An error ends the program or the test.
class Mirror {
 public:
  // The twin starts out equal. It lies at `place`, or else in memory of its own.
  explicit Mirror(const Buffer& host, std::byte* place = nullptr, int gpu = 0)
      : host_(host), twin_(host) {
    if (place == nullptr) memory_ = Gpu::Open(gpu).value()->Allocate(host.bytes() + 1).value();
    twin_.data = place != nullptr ? place : memory_.get();
    twin_.device = {Device::Kind::kCuda, gpu};
    Upload();
  }

  const Buffer& twin() const { return twin_; }

  void Upload(size_t count = SIZE_MAX) const {
    count = std::min(count, host_.count);
    Copy(host_.Slice(0, count), twin_.Slice(0, count));
  }
  void Download() const { Copy(twin_, host_); }

 private:
  static void Copy(const Buffer& from, const Buffer& to) {
    heal::Staging staging;
    const absl::Status copied = staging.Copy(from, to);
    if (!copied.ok()) throw std::runtime_error(copied.ToString());
  }

  Buffer host_;
  Buffer twin_;
  Gpu::Memory memory_;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_MIRROR_H_
