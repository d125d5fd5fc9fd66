// Between the protocol's plain values and their Protobuf form. Free text is made printable on the
// way in and on the way out, so neither side has to trust the other's.

#ifndef STAYLINE_CODEC_LIGHTHOUSE_H_
#define STAYLINE_CODEC_LIGHTHOUSE_H_

#include <optional>

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::codec {

wire::Upward Encode(const protocol::Upward& message);
wire::Downward Encode(const protocol::Downward& message);

// Empty for a kind of message that this build does not know. These offers are whole; for those on a
// stream, see offers.h.
std::optional<protocol::Upward> Decode(const wire::Upward& message);
std::optional<protocol::Downward> Decode(const wire::Downward& message);

// Parts of those, which the shards of a replica pass on to each other.
void Put(const protocol::Intent& in, wire::Intent* out);
void Put(const protocol::Handles& in, wire::Handles* out);
void Put(const protocol::Layout& in, wire::Layout* out);
void Put(const protocol::Quorum& in, wire::Quorum* out);
void Put(const protocol::Member& in, wire::Member* out);
void PutAllButMembers(const protocol::Quorum& in, wire::Quorum* out);
void Put(const SampleRange& in, wire::SampleRange* out);
protocol::Intent Get(const wire::Intent& in);
protocol::Handles Get(const wire::Handles& in);
protocol::Layout Get(const wire::Layout& in);
protocol::Quorum Get(const wire::Quorum& in);
SampleRange Get(const wire::SampleRange& in);

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_LIGHTHOUSE_H_
