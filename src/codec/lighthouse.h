// Between the protocol's plain values and their Protobuf form. Free text is made printable on the
// way in and on the way out, so neither side has to trust the other's.

#ifndef STAYLINE_CODEC_LIGHTHOUSE_H_
#define STAYLINE_CODEC_LIGHTHOUSE_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::codec {

wire::Upward Encode(const protocol::Upward& message);
wire::Downward Encode(const protocol::Downward& message);

// Empty for a kind of message that this build does not know.
std::optional<protocol::Upward> Decode(const wire::Upward& message);
std::optional<protocol::Downward> Decode(const wire::Downward& message);

// As bytes, for the shards of a replica to pass on to each other.
std::string Pack(const std::shared_ptr<const protocol::Quorum>& quorum);
absl::StatusOr<std::shared_ptr<const protocol::Quorum>> UnpackQuorum(const std::string& bytes);
std::string PackShard(const protocol::Layout& layout, const protocol::Handles& handles);
absl::StatusOr<std::pair<protocol::Layout, protocol::Handles>> UnpackShard(
    const std::string& bytes);

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_LIGHTHOUSE_H_
