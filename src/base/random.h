// Unpredictable values from the operating system, for nonces and secrets.

#ifndef STAYLINE_BASE_RANDOM_H_
#define STAYLINE_BASE_RANDOM_H_

#include <cstddef>
#include <cstdint>
#include <string>

namespace stayline {

uint64_t RandomNonce();

// At most 256.
std::string RandomBytes(size_t bytes);

// `bytes` random bytes, as twice as many hexadecimal digits.
std::string RandomHex(size_t bytes);

}  // namespace stayline

#endif  // STAYLINE_BASE_RANDOM_H_
