// Between the protocol's plain values and their Protobuf form. Free text is made printable on the
// way in and on the way out, so neither side has to trust the other's.

#ifndef STAYLINE_CODEC_LIGHTHOUSE_H_
#define STAYLINE_CODEC_LIGHTHOUSE_H_

#include <optional>
#include <vector>

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::codec {

wire::Upward Encode(const protocol::Upward& message);
wire::Downward Encode(const protocol::Downward& message);
wire::StatusReply Encode(const std::vector<protocol::JobStatus>& jobs);

// Empty for a kind of message that this build does not know.
std::optional<protocol::Upward> Decode(const wire::Upward& message);
std::optional<protocol::Downward> Decode(const wire::Downward& message);
std::vector<protocol::JobStatus> Decode(const wire::StatusReply& reply);

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_LIGHTHOUSE_H_
