// An HTTP server for requests without bodies. Only its source sees libmicrohttpd.

#ifndef STAYLINE_LIGHTHOUSE_DASHBOARD_HTTP_H_
#define STAYLINE_LIGHTHOUSE_DASHBOARD_HTTP_H_

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "net/address.h"
#include "net/credentials.h"

struct MHD_Daemon;

namespace stayline::lighthouse {

struct HttpRequest {
  std::string method;
  std::string path;
  std::multimap<std::string, std::string> query;
  std::string authorization;
  std::string host;  // As the header has it, with any port.
  bool over_tls = false;
  bool from_this_host = false;
};

struct HttpReply {
  unsigned code = 200;
  std::string body;
  std::map<std::string, std::string> headers;
};

struct HttpState;

// One thread serves all connections, within a CpuLimit, and waits for none of them. When there are
// too many, the address that has most loses its oldest, so a health check always gets in.
class HttpServer {
 public:
  using Handler = std::function<HttpReply(const HttpRequest&)>;

  // Port 0 picks a free one. It speaks HTTPS if `tls` has a certificate, and asks callers for none.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const net::HostPort& bind,
                                                           const net::Tls& tls, Handler handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  const std::string& url() const { return url_; }

 private:
  HttpServer();

  std::unique_ptr<HttpState> state_;
  net::Tls tls_;
  std::string url_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_DASHBOARD_HTTP_H_
