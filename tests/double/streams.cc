// Streams, each a thread with a queue, and events. No stream waits for the null stream unless it is
// told to: all behave as with CU_STREAM_NON_BLOCKING.

#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/double/common.h"
#include "tests/double/driver.h"

namespace stayline::test::gpu_double {
namespace {

thread_local bool on_stream_thread = false;

// At most one stream is captured at a time, in the global mode. Its work is not recorded.
std::atomic<CUstream> captured = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

}  // namespace

class Stream {
 public:
  explicit Stream(int device) : device_(device) {}

  static std::shared_ptr<Stream> Start(int device) {
    auto stream = std::make_shared<Stream>(device);
    stream->thread_ = std::thread(&Stream::Run, stream);
    return stream;
  }

  int device() const { return device_; }

  uint64_t Push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    wanted_.notify_one();
    return ++pushed_;
  }

  uint64_t end() {
    const std::lock_guard lock(mutex_);
    return pushed_;
  }

  bool Reached(uint64_t position) {
    const std::lock_guard lock(mutex_);
    return done_ >= position;
  }

  void Await(uint64_t position) {
    std::unique_lock lock(mutex_);
    advanced_.wait(lock, [&] { return done_ >= position; });
  }

  // The thread ends when the queue is drained. If it already is, the thread is gone on return.
  void Close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    wanted_.notify_one();
    if (done_ < pushed_) return thread_.detach();
    lock.unlock();
    thread_.join();
    // A joined thread is still listed in /proc for a moment.
    while (tgkill(getpid(), thread_id_, 0) == 0) usleep(20);
  }

 private:
  void Run() {
    on_stream_thread = true;
    thread_id_ = gettid();
    std::unique_lock lock(mutex_);
    while (true) {
      wanted_.wait(lock, [&] { return closed_ || !queue_.empty(); });
      if (queue_.empty()) return;
      std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      work = nullptr;  // What it holds is released before anybody sees it done.
      lock.lock();
      ++done_;
      advanced_.notify_all();
    }
  }

  const int device_;
  std::thread thread_;
  pid_t thread_id_ = 0;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable advanced_;
  std::deque<std::function<void()>> queue_;
  uint64_t pushed_ = 0;
  uint64_t done_ = 0;
  bool closed_ = false;
};

namespace {

struct Event {
  Mark Latest() {
    const std::lock_guard lock(mutex);
    return mark;
  }

  int device = 0;
  std::mutex mutex;
  Mark mark;
};

auto& null_streams = *new std::array<std::shared_ptr<Stream>, kDevices>;
auto& streams = *new Registry<CUstream, Stream>;
auto& events = *new Registry<CUevent, Event>;

// Like FindStream, for any current context.
std::shared_ptr<Stream> FindAnyStream(const char* call, CUstream handle) {
  const int device = RequireContext(call);
  Require(handle == nullptr || handle != captured, call, "the stream is being captured");
  const bool null = handle == nullptr || handle == CU_STREAM_LEGACY;
  return null ? null_streams[device] : streams.Find(handle);
}

std::shared_ptr<Event> FindEvent(const char* call, CUevent handle) {
  auto event = events.Find(handle);
  Require(event != nullptr, call, "the event is unknown or destroyed");
  return event;
}

}  // namespace

void StartStreams() {
  for (int device = 0; device < kDevices; ++device) null_streams[device] = Stream::Start(device);
}

bool Mark::Reached() const { return stream == nullptr || stream->Reached(position); }

void Mark::Await() const {
  if (stream != nullptr) stream->Await(position);
}

std::shared_ptr<Stream> FindStream(const char* call, CUstream handle) {
  auto stream = FindAnyStream(call, handle);
  if (stream != nullptr) RequireDevice(call, stream->device());
  return stream;
}

Mark Enqueue(const std::shared_ptr<Stream>& stream, std::function<void()> work) {
  return {stream, stream->Push(std::move(work))};
}

bool OnStreamThread() { return on_stream_thread; }

void RequireSafeInCapture(const char* call) {
  Require(captured == nullptr || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, call,
          "it would invalidate the capture of a graph");
}

extern "C" {

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode /*mode*/) {
  captured = handle;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream /*handle*/, CUgraph* graph) {
  captured = nullptr;
  *graph = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  RequireContext(__func__);
  const bool active = handle != nullptr && handle == captured;
  *status = active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* handle, unsigned /*flags*/) {
  *handle = streams.Add(Stream::Start(RequireContext(__func__)));
  Tally([](Census& census) { ++census.streams; });
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
  RequireContext(__func__);
  const auto stream = streams.Remove(handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  stream->Close();
  Tally([](Census& census) { --census.streams; });
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  RequireSafeInCapture(__func__);
  const auto stream = FindAnyStream(__func__, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (Fires(Fault::kDeviceLost)) return CUDA_ERROR_ECC_UNCORRECTABLE;
  stream->Await(stream->end());
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned /*flags*/) {
  const auto stream = FindStream(__func__, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  const Mark mark = FindEvent(__func__, event)->Latest();
  if (!mark.Reached()) stream->Push([mark] { mark.Await(); });
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  const auto stream = FindStream(__func__, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  stream->Push([function, data] { function(data); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  auto event = std::make_shared<Event>();
  event->device = RequireContext(__func__);
  *handle = events.Add(std::move(event));
  Tally([](Census& census) { ++census.events; });
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
  RequireContext(__func__);
  Require(events.Remove(handle) != nullptr, __func__, "the event is unknown or destroyed");
  Tally([](Census& census) { --census.events; });
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  const auto event = FindEvent(__func__, handle);
  RequireDevice(__func__, event->device);
  const auto stream = FindAnyStream(__func__, stream_handle);
  if (stream == nullptr || stream->device() != event->device) return CUDA_ERROR_INVALID_HANDLE;
  if (Fires(Fault::kDeviceLost)) return CUDA_ERROR_ECC_UNCORRECTABLE;
  const std::lock_guard lock(event->mutex);
  event->mark = {stream, stream->end()};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle) {
  RequireDriver(__func__);
  RequireSafeInCapture(__func__);
  const Mark mark = FindEvent(__func__, handle)->Latest();
  if (Fires(Fault::kDeviceLost)) return CUDA_ERROR_ECC_UNCORRECTABLE;
  return mark.Reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // extern "C"

}  // namespace stayline::test::gpu_double
