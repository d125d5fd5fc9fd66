// Fields that many messages have.

#ifndef STAYLINE_CODEC_FIELDS_H_
#define STAYLINE_CODEC_FIELDS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

#include "base/text.h"
#include "codec/version.h"
#include "protocol/messages.h"
#include "stayline/errors.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::codec {

inline std::string Text(absl::string_view text) { return Printable(text, kMaxReasonBytes); }

template <typename Message>
auto DecodeIf(bool present, const Message& message) {
  return present ? std::optional(Decode(message)) : std::nullopt;
}

using WireNames = google::protobuf::RepeatedPtrField<std::string>;

inline void Encode(const std::vector<ReplicaName>& in, WireNames* out) {
  for (const ReplicaName& name : in) out->Add(Text(name.text));
}
inline std::vector<ReplicaName> Decode(const WireNames& in) {
  std::vector<ReplicaName> out;
  for (const std::string& name : in) out.push_back({Text(name)});
  return out;
}

inline void Encode(const absl::Status& in, wire::Refused* out) {
  out->set_code(in.raw_code());
  out->set_reason(Text(in.message()));
}
inline absl::Status Decode(const wire::Refused& in) {
  const auto code = static_cast<absl::StatusCode>(in.code());
  return {code == absl::StatusCode::kOk ? kAborted : code, Text(in.reason())};
}

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_FIELDS_H_
