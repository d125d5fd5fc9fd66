// Versions and quorum ids in Protobuf, for the lighthouse's messages, the shards' and the state's
// manifests.

#ifndef STAYLINE_CODEC_VERSION_H_
#define STAYLINE_CODEC_VERSION_H_

#include "stayline/ids.h"
#include "stayline/wire/version.pb.h"

namespace stayline::codec {

inline void Encode(QuorumId id, wire::QuorumId* out) {
  out->set_counter(id.counter);
  out->set_nonce(id.nonce);
}

inline void Encode(const Version& version, wire::Version* out) {
  out->set_step(version.step);
  Encode(version.committed_by, out->mutable_committed_by());
}

inline QuorumId Decode(const wire::QuorumId& in) { return {in.counter(), in.nonce()}; }

inline Version Decode(const wire::Version& in) {
  return {Step(in.step()), Decode(in.committed_by())};
}

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_VERSION_H_
