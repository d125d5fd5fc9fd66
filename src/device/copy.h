// The copy that the host backend makes into and out of shared memory.

#ifndef STAYLINE_DEVICE_COPY_H_
#define STAYLINE_DEVICE_COPY_H_

#include <cstddef>

namespace stayline {

// memcpy for data that another core has just written or is about to read. At these sizes glibc uses
// `rep movsb`, which is slower than a plain vector loop when the lines are not in this core's
// cache.
void CopyAcrossCores(std::byte* to, const std::byte* from, size_t size);

}  // namespace stayline

#endif  // STAYLINE_DEVICE_COPY_H_
