// Offers on a stream. A quorum has the handles of all its members and goes to each of them, so
// whole offers would cost the square of the job's size. All but a stream's first therefore say only
// what has changed since the one before, their base.

#ifndef STAYLINE_CODEC_OFFERS_H_
#define STAYLINE_CODEC_OFFERS_H_

#include <memory>
#include <optional>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::codec {

// `base` is null for a stream's first offer. It takes linear time, and finds all members that are
// unchanged if both quorums are in the order of their names.
wire::Downward EncodeOffer(const protocol::Offer& offer, const protocol::Quorum* base);

// Decodes all that comes from the lighthouse on one stream, in order.
class StreamDecoder {
 public:
  // Empty for a kind of message that this build does not know. kCorrupt for an offer that does not
  // fit the one before, after which the stream is of no use.
  absl::StatusOr<std::optional<protocol::Downward>> Decode(const wire::Downward& message);

 private:
  std::shared_ptr<const protocol::Quorum> base_;
};

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_OFFERS_H_
