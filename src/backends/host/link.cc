#include "backends/host/link.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/status.h"
#include "base/suspects.h"

namespace stayline::host {
namespace {

// In a collective both sides want the link at once. The one whose call would lose waits this long,
// and then calls only to learn whether the other lives.
constexpr absl::Duration kTimeForThePeerToCall = absl::Milliseconds(20);
// With pauses that double from a millisecond.
constexpr int kMostCalls = 8;
// After an outage TCP may wait for minutes before it tries again, while a new call would get
// through.
constexpr absl::Duration kTimeToAcknowledge = absl::Seconds(1);

}  // namespace

void Link::Want(Rank peer, bool late) {
  if (lent_ || std::exchange(wanted_, true)) return;
  peer_ = peer;
  late_ = late;
  failures_ = 0;
  const bool yields = lane_ == kCollectiveLane && own_id_ < peer_id_;
  call_at_ = SteadyNow() + (yields ? kTimeForThePeerToCall : absl::ZeroDuration());
  due_at_ = absl::InfinitePast();
}

bool Link::TakesCall() const {
  return !connected() || (setup_.has_value() && setup_->unanswered() && own_id_ < peer_id_);
}

void Link::Answer(net::Socket socket) {
  setup_.emplace(std::move(socket));
  due_at_ = absl::InfinitePast();
}

void Link::BeginSession() {
  if (early_opening_.has_value()) due_at_ = absl::InfinitePast();
}

void Link::EndSession(std::unique_ptr<Channel> given_back, const Marker& end) {
  if (std::exchange(lent_, false)) {
    channel_ = std::move(given_back);
    given_back_at_ = SteadyNow();
  }
  // A P2pEngine knows nothing of markers, and the peer's may have the channel by now.
  if (lane_ != kCollectiveLane && stage_ >= Stage::kStarted) channel_.reset();
  if (channel_ != nullptr && stage_ != Stage::kIdle) channel_->PostMarker(end);
  if (stage_ != Stage::kIdle || wanted_) due_at_ = absl::InfinitePast();
  stage_ = Stage::kIdle;
  wanted_ = late_ = false;
}

void Link::OnPolled(short events) {
  if (events == 0) return;
  if (channel_ != nullptr) channel_->EndSleep(events);
  due_at_ = absl::InfinitePast();
}

std::optional<absl::Time> Link::idle_since() const {
  const bool idle =
      channel_ != nullptr && !wanted_ && stage_ == Stage::kIdle && !early_opening_.has_value();
  return idle ? given_back_at_ : std::nullopt;
}

void Link::Advance(Session* session) {
  interest_ = {.fd = -1};
  due_at_ = absl::InfiniteFuture();
  absl::Status status = Connect(session);
  if (status.ok() && channel_ != nullptr) status = Negotiate(session);
  if (!status.ok()) OnBroken(status, session);
  if (wanted_ && !connected()) due_at_ = call_at_;
}

absl::Status Link::Connect(const Session* session) {
  if (wanted_ && !connected() && SteadyNow() >= call_at_) {
    const net::Purpose purpose = {.session = lane_, .caller = static_cast<int64_t>(own_id_)};
    ASSIGN_OR_RETURN(net::Call call,
                     net::Call::Begin(session->members->handles[peer_], purpose, options_));
    setup_.emplace(std::move(call));
  }
  if (!setup_.has_value()) return absl::OkStatus();
  ASSIGN_OR_RETURN(channel_, setup_->Advance());
  if (channel_ == nullptr) {
    interest_ = setup_->interest();
  } else {
    setup_.reset();
  }
  return absl::OkStatus();
}

absl::Status Link::Negotiate(Session* session) {
  channel_->BeginSleep(true, true);
  if (early_opening_.has_value()) OnMarker(*std::exchange(early_opening_, std::nullopt), session);
  if (wanted_) Open(*session->members);
  while (stage_ != Stage::kBothStarted) {
    const std::optional<Marker> marker = channel_->TakeMarker();
    if (!marker.has_value()) break;
    OnMarker(*marker, session);
  }
  const bool flushed = channel_->FlushMarkers();
  if (stage_ == Stage::kBothStarted && flushed) {
    Lend(*session);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(channel_->read_error());
  RETURN_IF_ERROR(channel_->write_error());
  interest_ = channel_->BeginSleep(stage_ != Stage::kBothStarted, !flushed);
  // Any later, the peer may have lent the channel already.
  if (stage_ != Stage::kOpened) return absl::OkStatus();
  if (SteadyNow() < posted_at_ + kTimeToAcknowledge) {
    due_at_ = posted_at_ + kTimeToAcknowledge;
  } else if (channel_->socket()->IsRetransmitting()) {
    return Error(kPeerLost, "its machine acknowledges nothing");
  }
  return absl::OkStatus();
}

void Link::OnMarker(const Marker& marker, Session* session) {
  const bool ours = session != nullptr && marker.session == session->members->session;
  switch (marker.kind) {
    case Marker::kOpen:
    case Marker::kOpenLate:
      return ours ? OnOpening(marker, *session) : OnOtherOpening(marker);
    case Marker::kStart:
      if (ours && stage_ == Stage::kStarted) stage_ = Stage::kBothStarted;
      return;
    default:
      if (early_opening_ && early_opening_->session == marker.session) early_opening_.reset();
      // A program may use an id again, and then this is the end of its last session.
      if (!ours || (marker.joined != 0 && !late_ && stage_ < Stage::kStarted)) return;
      stage_ = Stage::kIdle;  // Whoever wants it later asks again, and is refused.
      if (std::exchange(wanted_, false)) {
        session->inbox.Deliver({peer_, Error(kPeerLost, "connection closed"), marker});
      }
  }
}

void Link::OnOtherOpening(const Marker& marker) {
  const auto end = std::ranges::find(ended_, marker.session, &Marker::session);
  const bool late = marker.kind == Marker::kOpenLate;
  if (end != ended_.end() && (late || end->joined == 0)) return channel_->PostMarker(*end);
  if (late) return channel_->PostMarker({.session = marker.session});
  early_opening_ = marker;
}

void Link::OnOpening(const Marker& marker, Session& session) {
  const Members& members = *session.members;
  Open(members);
  if (marker.roster != members.roster || marker.rank < 0 ||
      marker.rank >= std::ssize(members.ids) || members.ids[marker.rank] != peer_id_) {
    return session.inbox.Deliver(
        {Arrival::kEverybody,
         Error(kRanksDisagree, "rank ", marker.rank, " was given another list of handles")});
  }
  if (stage_ != Stage::kOpened) return;
  peer_ = Rank(marker.rank);
  Post(members, Marker::kStart);
  stage_ = Stage::kStarted;
}

void Link::Open(const Members& members) {
  if (stage_ != Stage::kIdle) return;
  Post(members, late_ ? Marker::kOpenLate : Marker::kOpen);
  stage_ = Stage::kOpened;
}

void Link::Post(const Members& members, Marker::Kind kind) {
  channel_->PostMarker(
      {.session = members.session, .roster = members.roster, .kind = kind, .rank = members.rank});
  posted_at_ = SteadyNow();
}

void Link::Lend(Session& session) {
  channel_->EndSleep(0);
  if (session.on_lent) session.on_lent(lane_, channel_->socket());
  session.inbox.Deliver({peer_, std::move(channel_)});
  lent_ = true;
  wanted_ = false;
}

void Link::OnBroken(const absl::Status& error, Session* session) {
  const bool reached = channel_ != nullptr || (setup_.has_value() && setup_->connected());
  channel_.reset();
  setup_.reset();
  stage_ = Stage::kIdle;
  early_opening_.reset();
  given_back_at_.reset();
  interest_ = {.fd = -1};
  due_at_ = absl::InfiniteFuture();
  if (!wanted_) return;
  if (reached && error.code() != kExhausted && ++failures_ < kMostCalls) {
    call_at_ = SteadyNow() + absl::Milliseconds((1 << (failures_ - 1)) - 1);
    return;
  }
  wanted_ = false;
  const bool lost = error.code() == kPeerLost;
  session->inbox.Deliver(
      {peer_, lost ? WithSuspects(error, Suspicion::kUnreachable, {peer_}) : error});
}

}  // namespace stayline::host
