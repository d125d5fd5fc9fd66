#include "checkpoint/background_write.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "base/status.h"
#include "checkpoint/draft.h"
#include "protocol/writing.h"

namespace stayline::checkpoint {

using protocol::WriteStage;

// The thread's work, and what it shares with the owner. An abandoned thread keeps it.
class BackgroundWrite::Writer {
 public:
  Writer(Folder folder, const Options& options, const std::shared_ptr<Spool>& bytes)
      : folder_(std::move(folder)),
        options_(options),
        path_(folder_.PathOf(options.version)),
        draft_(Folder::DraftOf(path_)),
        spool_(bytes),
        result_{.path = path_},
        permitted_(options.parts > 0 ? WriteStage::kWriting : WriteStage::kDrafted) {}

  void Run(std::shared_ptr<Spool> spool) {
    // A limit on the size of files is then an error, as a full disk is.
    sigset_t too_large;
    sigemptyset(&too_large);
    sigaddset(&too_large, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &too_large, nullptr);

    absl::Status status = options_.obstacle;
    if (status.ok()) status = options_.part > 0 ? Help(*spool) : Write(spool);
    if (spool != nullptr) std::exchange(spool, nullptr)->Abandon();
    const MutexLock lock(mutex_);
    result_.status.Update(status);
    ended_ = true;
    changed_.NotifyAll();
  }

  protocol::result::Write Await(const protocol::action::AwaitWrite& await) {
    const absl::Time until = SteadyNow() + await.longest;
    const MutexLock lock(mutex_);
    while (result_.stage < await.stage && result_.status.ok() &&
           changed_.Wait(mutex_, std::min(until, moved_at_ + await.patience))) {
    }
    protocol::result::Write result = result_;
    if (result.stage < await.stage) {
      result.idle = SteadyNow() - moved_at_;
    } else {
      result.status = absl::OkStatus();  // A failure is that of a later stage.
    }
    return result;
  }

  // Returns whether the thread has ended before it was idle for `patience`.
  bool AwaitEnd(absl::Duration patience) {
    const MutexLock lock(mutex_);
    while (!ended_ && changed_.Wait(mutex_, moved_at_ + patience)) {
    }
    return ended_;
  }

  // Lets the thread go on as far as `stage`.
  void Permit(WriteStage stage, const Version& oldest_kept = {}) {
    const MutexLock lock(mutex_);
    Wake();
    permitted_ = std::max(permitted_, stage);
    oldest_kept_ = oldest_kept;
  }

  const Folder& folder() const { return folder_; }

  WriteStage permitted() {
    const MutexLock lock(mutex_);
    return permitted_;
  }

  void Cancel(const absl::Status& reason) {
    {
      const MutexLock lock(mutex_);
      if (permitted_ == WriteStage::kOver) return;
      Wake();
      result_.status.Update(Annotate(reason, result_.path));
    }
    if (const std::shared_ptr<Spool> spool = spool_.lock()) spool->Abandon();
  }

 private:
  // Lets go of `spool`, and so of the snapshot's memory, as soon as it can.
  absl::Status Write(std::shared_ptr<Spool>& spool) {
    absl::Status status = WriteDraft(*spool);
    std::exchange(spool, nullptr)->Abandon();
    if (status.ok()) status = TakeLaterStages();
    if (status.ok()) return status;
    unlink(draft_.c_str());
    // Before it was confirmed it had no parts, and those of its version would be a later try's.
    if (options_.parts > 0 && permitted() > WriteStage::kWriting)
      folder_.RemoveParts(options_.version);
    return status;
  }

  absl::Status WriteDraft(Spool& spool) {
    folder_.RemoveDrafts(options_.version);  // First, for this one may need their room.
    RETURN_IF_ERROR(folder_.Prepare());
    return Annotate(Fill(spool), path_);
  }

  absl::Status Fill(Spool& spool) {
    ASSIGN_OR_RETURN(const Extent draft, CreateDraft(draft_));
    if (options_.parts == 0) {
      const auto next = [&spool](std::vector<std::byte>& bytes) { return spool.Take(bytes); };
      return FillDraft(draft, spool.size(), next, proceed_);
    }
    ASSIGN_OR_RETURN(const DividedDraft divided, Divide(spool));
    return divided.Lead(draft);
  }

  absl::Status Help(Spool& spool) {
    ASSIGN_OR_RETURN(const DividedDraft divided, Divide(spool));
    return divided.Help(options_.part);
  }

  absl::StatusOr<DividedDraft> Divide(const Spool& spool) {
    RETURN_IF_ERROR(Reach(WriteStage::kWriting));
    return DividedDraft::Of(folder_, *spool.copy(), options_.parts, proceed_);
  }

  absl::Status TakeLaterStages() {
    RETURN_IF_ERROR(Reach(WriteStage::kDrafted));
    RETURN_IF_ERROR(Annotate(folder_.Publish(draft_, path_), path_));
    RETURN_IF_ERROR(Reach(WriteStage::kPublished));
    RETURN_IF_ERROR(VerifyOlder());
    RETURN_IF_ERROR(Reach(WriteStage::kVerified));
    folder_.RemoveBefore(oldest_kept());
    return Reach(WriteStage::kOver);
  }

  absl::Status VerifyOlder() {
    ASSIGN_OR_RETURN(const std::vector<Version> versions, folder_.List());
    std::vector<Version> whole;
    for (const Version& older : versions) {
      RETURN_IF_ERROR(NoteProgress());
      if (older >= options_.version || std::ssize(whole) == options_.older_kept) continue;
      const absl::StatusOr<Reader> file = Reader::Open(folder_.PathOf(older), folder_.owner());
      if (file.ok() && file->Verify([this] { NoteProgress().IgnoreError(); }).ok())
        whole.push_back(older);
    }
    const MutexLock lock(mutex_);
    result_.whole = std::move(whole);
    return absl::OkStatus();
  }

  // Returns once the thread may go on from `stage`.
  absl::Status Reach(WriteStage stage) {
    const MutexLock lock(mutex_);
    moved_at_ = SteadyNow();
    result_.stage = stage;
    if (stage == WriteStage::kPublished) result_.published_after = moved_at_ - begun_at_;
    result_.busy += moved_at_ - busy_since_;
    changed_.NotifyAll();
    while (result_.status.ok() && stage == permitted_ && stage != WriteStage::kOver) {
      changed_.Wait(mutex_);
    }
    busy_since_ = SteadyNow();
    return result_.status;
  }

  // The time for which the thread has waited for its owner says nothing of the disk.
  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (result_.stage == permitted_) moved_at_ = SteadyNow();
    changed_.NotifyAll();
  }

  absl::Status NoteProgress() {
    const MutexLock lock(mutex_);
    moved_at_ = SteadyNow();
    return result_.status;
  }

  Version oldest_kept() {
    const MutexLock lock(mutex_);
    return oldest_kept_;
  }

  const Folder folder_;
  const Options options_;
  const std::string path_;
  const std::string draft_;
  const Proceed proceed_ = [this] { return NoteProgress(); };
  const std::weak_ptr<Spool> spool_;
  const absl::Time begun_at_ = SteadyNow();

  Mutex mutex_;
  CondVar changed_;
  protocol::result::Write result_ ABSL_GUARDED_BY(mutex_);
  absl::Time moved_at_ ABSL_GUARDED_BY(mutex_) = begun_at_;
  absl::Time busy_since_ ABSL_GUARDED_BY(mutex_) = begun_at_;
  WriteStage permitted_ ABSL_GUARDED_BY(mutex_);
  Version oldest_kept_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

BackgroundWrite::BackgroundWrite(Folder folder, const Options& options,
                                 std::shared_ptr<Spool> bytes)
    : writer_(std::make_shared<Writer>(std::move(folder), options, bytes)),
      thread_(&Writer::Run, writer_, std::move(bytes)) {}

BackgroundWrite::~BackgroundWrite() {
  constexpr absl::Duration kPatience = protocol::Writing::kStalledAfter;
  if (writer_->permitted() > WriteStage::kDrafted) {
    Await({WriteStage::kPublished, absl::InfiniteDuration(), kPatience});
  }
  Cancel(Error(kAborted, "the replica has ended"));
  writer_->AwaitEnd(kPatience) ? thread_.join() : thread_.detach();
}

protocol::result::Write BackgroundWrite::Await(const protocol::action::AwaitWrite& await,
                                               const OnProgress& on_progress) const {
  constexpr absl::Duration kTick = absl::Milliseconds(50);
  for (const absl::Time until = SteadyNow() + await.longest;;) {
    protocol::result::Write result =
        writer_->Await({await.stage, std::min(kTick, until - SteadyNow()), await.patience});
    if (result.stage >= await.stage || !result.status.ok() || result.idle >= await.patience ||
        SteadyNow() >= until) {
      return result;
    }
    if (result.idle < kTick) on_progress();
  }
}

void BackgroundWrite::Confirm() { writer_->Permit(WriteStage::kDrafted); }

void BackgroundWrite::Publish() { writer_->Permit(WriteStage::kVerified); }

void BackgroundWrite::RemoveBefore(const Version& oldest_kept) {
  writer_->Permit(WriteStage::kOver, oldest_kept);
}

void BackgroundWrite::Cancel(const absl::Status& reason) { writer_->Cancel(reason); }

bool BackgroundWrite::IsStuckIn(const Folder& folder) const {
  return folder.path() == writer_->folder().path() && !ended() &&
         writer_->Await({WriteStage::kOver}).idle >= protocol::Writing::kStalledAfter;
}

bool BackgroundWrite::ended() const { return writer_->AwaitEnd(-absl::InfiniteDuration()); }

}  // namespace stayline::checkpoint
