// What the shards of a replica say to each other, to and from its Protobuf form.

#ifndef STAYLINE_CODEC_SHARDS_H_
#define STAYLINE_CODEC_SHARDS_H_

#include <optional>

#include "absl/status/status.h"

#include "protocol/actions.h"
#include "protocol/reports.h"
#include "stayline/wire/shards.pb.h"

namespace stayline::codec {

void Encode(const absl::Status& in, wire::shards::Status* out);
absl::Status Decode(const wire::shards::Status& in);

// For the reports that a sibling makes. Decoding gives nothing if there is no kind.
void Encode(const protocol::Report& in, wire::shards::Report* out);
std::optional<protocol::Report> Decode(const wire::shards::Report& in);

void Encode(const protocol::SharedAction& in, wire::shards::Action* out);
std::optional<protocol::SharedAction> Decode(const wire::shards::Action& in);

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_SHARDS_H_
