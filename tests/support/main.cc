#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "gmock/gmock.h"

#include "tests/support/process.h"

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
int main(int argc, char** argv) {
  // Nothing of the caller's own jobs reaches the tests, and all their traffic stays on loopback.
  std::vector<std::string> inherited;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (absl::StartsWith(*entry, "STAYLINE_")) inherited.emplace_back(*entry);
  }
  for (const std::string& entry : inherited) unsetenv(entry.substr(0, entry.find('=')).c_str());
  for (const char* torchruns : {"RANK", "WORLD_SIZE", "MASTER_ADDR"}) unsetenv(torchruns);
  setenv("STAYLINE_INTERFACE", "lo", 1);

  const stayline::test::TempFolder state;
  setenv("XDG_STATE_HOME", (state / "state").c_str(), 1);

  // ThreadSanitizer starts a thread of its own with the first one, which would count as a leak.
  std::thread([] {}).join();

  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
// NOLINTEND(concurrency-mt-unsafe)
