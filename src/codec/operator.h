// The Protobuf form of what an operator asks the lighthouse, and of its answers.

#ifndef STAYLINE_CODEC_OPERATOR_H_
#define STAYLINE_CODEC_OPERATOR_H_

#include <vector>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::codec {

wire::StatusReply Encode(const std::vector<protocol::JobStatus>& jobs);
wire::DismissRequest Encode(const protocol::DismissRequest& request);
wire::DismissReply Encode(const absl::StatusOr<std::vector<ReplicaName>>& told);
wire::ScaleReply Encode(const absl::StatusOr<wire::ScaleReply>& reply);

protocol::DismissRequest Decode(const wire::DismissRequest& request);
absl::StatusOr<std::vector<ReplicaName>> Decode(const wire::DismissReply& reply);
absl::StatusOr<wire::ScaleReply> Decode(const wire::ScaleReply& reply);

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_OPERATOR_H_
