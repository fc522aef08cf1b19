#include "torchrig/server/http/connections.h"

#include <sys/resource.h>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>
#include <thread>
#include <unordered_set>

#include "torchrig/server/http/authorization.h"

namespace torchrig::detail {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr uint32_t kMaxHttpHeaderBytes = 16 << 10;
// Bodies above this size need a BodyRoom.
constexpr uint64_t kSmallBody = 64 << 10;

class Connection;

}  // namespace

struct HttpServer::State {
  void listen();
  void accept();
  void close_all_that_are_idle();

  HttpOptions options;
  Handler handler;
  std::unordered_set<Connection*> connections = {};
  std::atomic<uint64_t> request_bytes = 0;
  std::atomic<uint64_t> answer_bytes = 0;
  bool is_draining = false;
  asio::io_context context = asio::io_context(1);
  tcp::acceptor acceptor = tcp::acceptor(context);
  asio::steady_timer pause = asio::steady_timer(context);
  tcp::endpoint address = {};
  std::thread thread = {};
};

namespace {

// Beast's own reserves the length that a request declares.
struct GrowingBody : http::string_body {
  struct reader : http::string_body::reader {  // NOLINT(*-identifier-naming): Beast's name.
    using http::string_body::reader::reader;
    static void init(const auto& /*length*/, ErrorCode& error) { error = {}; }
  };
};

// Room for a large body. A request holds it until it has left all queues, and an answer until it is
// sent.
class BodyRoom : Immovable {
 public:
  BodyRoom(std::atomic<uint64_t>& total, const HttpOptions& options)
      : total_(total), most_(kLargestBodiesAtOnce * options.max_body_bytes) {}
  ~BodyRoom() { total_ -= bytes_; }

  /// One that is alone always has room.
  bool grow_to(uint64_t bytes) {
    if (bytes <= std::max(kSmallBody, bytes_)) return true;
    for (uint64_t total = total_; total == bytes_ || total - bytes_ + bytes <= most_;) {
      if (!total_.compare_exchange_weak(total, total - bytes_ + bytes)) continue;
      bytes_ = bytes;
      return true;
    }
    return false;
  }

  void shrink_to(uint64_t bytes) {
    if (bytes < bytes_) total_ -= std::exchange(bytes_, bytes) - bytes;
  }

 private:
  std::atomic<uint64_t>& total_;
  uint64_t most_;
  uint64_t bytes_ = 0;
};

StatusError no_room_for(const char* what) {
  return StatusError(Status::Unavailable, "The server has too many large ", what,
                     " at once. Try again.");
}

// Reads a request, waits for its answer, writes that, and starts again. Only the server's thread
// touches it, and it lives while something waits on its socket or its timer.
class Connection : public std::enable_shared_from_this<Connection>, Immovable {
 public:
  Connection(HttpServer::State& server, tcp::socket socket)
      : server_(server), socket_(std::move(socket)), timer_(server.context) {
    server_.connections.insert(this);
  }
  ~Connection() { server_.connections.erase(this); }

  void start() {
    ErrorCode ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    if (std::cmp_less_equal(server_.connections.size(), server_.options.max_connections))
      return read_header();
    refuse(503, "The server is at its limit of ", server_.options.max_connections,
           " connections. Try again.");
  }

  void close_if_idle() {
    ErrorCode ignored;
    if (parser_ && !parser_->got_some() && buffer_.size() == 0 && socket_.available(ignored) == 0)
      close();
  }

 private:
  using Parser = http::request_parser<GrowingBody>;

  class Call : public HttpCall {
   public:
    explicit Call(Connection& connection)
        : context_(connection.server_.context),
          connection_(connection.weak_from_this()),
          number_(connection.number_),
          room_(std::move(connection.room_)),
          server_(connection.server_) {
      answer_room = std::make_shared<BodyRoom>(server_.answer_bytes, server_.options);
    }

    void answer_with(std::function<HttpReply()> make) override {
      on_connection([make = std::move(make)](Connection& connection) { connection.send(make()); });
    }

    void limit_wait(std::chrono::microseconds time) override {
      on_connection([deadline = arrival + time](Connection& connection) {
        if (deadline < connection.deadline_) connection.expire_at(deadline);
      });
    }

    void reserve_for_request(uint64_t bytes) override {
      if (!room_) room_ = std::make_shared<BodyRoom>(server_.request_bytes, server_.options);
      if (!room_->grow_to(bytes)) throw no_room_for("requests");
    }

    void reserve_for_answer(uint64_t bytes) override {
      if (!answer_room->grow_to(bytes)) throw no_room_for("answers");
    }

    /// The connection takes it over only for a promised answer, when no other thread uses it.
    std::shared_ptr<BodyRoom> answer_room;

   private:
    template <typename Action>
    void on_connection(Action action) {
      asio::post(context_,
                 [weak = connection_, number = number_, action = std::move(action)]() mutable {
                   if (const auto connection = weak.lock();
                       connection && connection->call_ && connection->number_ == number)
                     action(*connection);
                 });
    }

    asio::io_context& context_;
    std::weak_ptr<Connection> connection_;
    uint64_t number_;
    std::shared_ptr<BodyRoom> room_;
    HttpServer::State& server_;
  };

  // A handler that goes on with a method, unless the connection has failed.
  auto then(void (Connection::*next)()) {
    return [self = shared_from_this(), next](const ErrorCode& error, size_t /*bytes*/) {
      error ? self->on_failure(error) : ((*self).*next)();
    };
  }

  // Setting a timer takes a system call, so one that would ring early is left to do so.
  void expire_at(ServerClock::time_point moment) {
    deadline_ = moment;
    if (std::exchange(is_timed_, true) && timer_.expiry() <= moment) return;
    timer_.expires_at(moment);
    timer_.async_wait([self = shared_from_this()](const ErrorCode& error) {
      if (!error && self->socket_.is_open()) self->on_timer();
    });
  }

  void on_timer() {
    is_timed_ = false;
    if (ServerClock::now() < deadline_) return expire_at(deadline_);
    const HttpOptions& options = server_.options;
    // The time for idling is over, and that for a request that has begun starts.
    if (parser_ && (parser_->got_some() || buffer_.size() > 0) &&
        !std::exchange(is_in_request_, true))
      return expire_at(ServerClock::now() + options.idle_timeout);
    if (!call_) return close();
    using enum HttpCall::Stage;
    const auto end = call_->arrival + options.timeout;
    auto stage = call_->stage.load();
    do {
      if (stage == Promised) return expire_at(ServerClock::now() + options.timeout);
      if (stage == Running && ServerClock::now() < end) return expire_at(end);
    } while (!call_->stage.compare_exchange_weak(stage, Overdue));
    send(
        error_reply(503, "The request has passed its deadline. Try again, or allow it more time."));
  }

  void close() {
    ErrorCode ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
  }

  void read_header() {
    Parser& parser = parser_.emplace();
    is_in_request_ = wants_no_body_ = is_openais_ = false;
    parser.header_limit(kMaxHttpHeaderBytes);
    parser.body_limit(server_.options.max_body_bytes);
    expire_at(ServerClock::now() + server_.options.idle_timeout);
    http::async_read_header(socket_, buffer_, parser, then(&Connection::on_header));
  }

  Parser& parser() { return *parser_; }  // NOLINT(*-unchecked-optional-access)

  std::string header(const char* name) { return std::string(parser().get()[name]); }

  void on_header() {
    const auto& request = parser().get();
    const std::string& token = server_.options.token;
    const bool is_post = request.method() == http::verb::post;
    wants_no_body_ = request.method() == http::verb::head;
    is_openais_ = request.target().starts_with("/v1/");
    if (!token.empty() && request.target() != "/v2/health/live" &&
        request.target() != "/v2/health/ready" &&
        !is_authorized(header("Authorization"), token, /*only_reads=*/!is_post))
      return refuse(401,
                    "The request needs the header \"Authorization: Bearer TOKEN\", with this "
                    "server's token.");
    if (request.method() != http::verb::get && !is_post && !wants_no_body_)
      return refuse(405, "The server takes only GET, HEAD and POST.");
    const std::string encoding = lower_case(header("Content-Encoding"));
    is_compressed_ = encoding == "gzip" || encoding == "x-gzip" || encoding == "deflate";
    if (!encoding.empty() && encoding != "identity" && !is_compressed_)
      return refuse(415, "The body's encoding is ", quote(encoding),
                    ". Send it plain, or as gzip or deflate.");
    if (parser().is_done()) return on_request();
    room_ = std::make_shared<BodyRoom>(server_.request_bytes, server_.options);
    parser().eager(true);
    if (lower_case(header("Expect")) != "100-continue") return read_body();
    static constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
    asio::async_write(socket_, asio::buffer(kContinue.data(), kContinue.size()),
                      then(&Connection::read_body));
  }

  void read_body() {
    if (room_ && !room_->grow_to(parser().get().body().size()))
      return refuse(503, no_room_for("requests").what());
    if (parser().is_done()) return on_request();
    // Beast reads as much at a time as the buffer has room for.
    buffer_.reserve(std::min(parser().content_length().value_or(kSmallBody), kSmallBody));
    http::async_read_some(socket_, buffer_, parser(), then(&Connection::read_body));
  }

  void on_request() {
    ++number_;
    call_ = std::make_shared<Call>(*this);
    auto& request = parser().get();
    call_->is_post = request.method() == http::verb::post;
    call_->path = std::string(request.target().substr(0, request.target().find('?')));
    call_->host = header("Host");
    call_->is_compressed = is_compressed_;
    call_->json_bytes = header("Inference-Header-Content-Length");
    call_->body = std::move(request.body());
    keeps_alive_ = request.keep_alive();
    version_ = request.version();
    parser_.reset();
    expire_at(call_->arrival + server_.options.timeout);
    watch_for_leaving();
    server_.handler(call_);
  }

  void watch_for_leaving() {
    if (std::exchange(is_watching_, true)) return;
    socket_.async_receive(asio::buffer(&peeked_, 1), tcp::socket::message_peek,
                          [self = shared_from_this()](const ErrorCode& error, size_t /*bytes*/) {
                            self->is_watching_ = false;
                            if (error) self->on_end_of_input();
                          });
  }

  // The system reports it only once, so a read would now wait for the timer.
  void on_end_of_input() {
    input_has_ended_ = true;
    if (call_) see_if_client_listens();
    if (parser_ && buffer_.size() == 0) close();
  }

  // A client that has left looks like one that has shut only its own side, as `nc` does, until it
  // is sent something. So the first byte of the answer, which is always the same, goes ahead.
  void see_if_client_listens() {
    const ssize_t sent = ::send(socket_.native_handle(), "H", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) call_->client_has_left = true;
    bytes_sent_ahead_ = sent > 0 ? 1 : 0;
    socket_.async_wait(tcp::socket::wait_error,
                       [call = std::weak_ptr(call_)](const ErrorCode& error) {
                         if (const auto waiting = call.lock(); waiting && !error)
                           waiting->client_has_left = true;
                       });
  }

  void on_failure(const ErrorCode& error) {
    const HttpOptions& options = server_.options;
    if (error == http::error::body_limit) {
      is_openais_ = parser().get().target().starts_with("/v1/");
      refuse(413, "The body is past the limit of ", format_bytes(options.max_body_bytes), '.');
    } else if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      refuse(431, "The headers are past the limit of ", format_bytes(kMaxHttpHeaderBytes), '.');
    } else if (error != http::error::end_of_stream &&
               error.category() == make_error_code(http::error::bad_method).category()) {
      refuse(400, "The request is not plain HTTP/1.1: ", error.message(), '.');
    } else {
      close();
    }
  }

  // For a request that has not been read to its end.
  void refuse(int status, const auto&... message) {
    keeps_alive_ = false;
    room_.reset();
    parser_.reset();
    send(error_reply(status, concat(message...)));
  }

  void send(HttpReply reply) {
    const bool is_promised = call_ && call_->stage == HttpCall::Stage::Promised;
    room_ = is_promised ? call_->answer_room
                        : std::make_shared<BodyRoom>(server_.answer_bytes, server_.options);
    call_.reset();
    room_->shrink_to(reply.body.size());
    if (!is_promised && !room_->grow_to(reply.body.size()))
      reply = error_reply(no_room_for("answers"));
    if (is_openais_ && reply.fault) reply.body = openai_error_text(reply);
    keeps_alive_ = keeps_alive_ && !server_.is_draining;
    write_head(reply);
    body_ = wants_no_body_ ? std::string() : std::move(reply.body);
    expire_at(ServerClock::now() + server_.options.idle_timeout);
    const std::array<asio::const_buffer, 2> parts{
        asio::buffer(head_) + std::exchange(bytes_sent_ahead_, 0), asio::buffer(body_)};
    asio::async_write(socket_, parts, then(&Connection::on_sent));
  }

  void write_head(const HttpReply& reply) {
    head_ = version_ == 10 ? "HTTP/1.0 " : "HTTP/1.1 ";
    head_ += std::to_string(reply.status) + ' ';
    head_ += std::string(http::obsolete_reason(static_cast<http::status>(reply.status)));
    head_ += "\r\nContent-Type: ";
    head_ += reply.content_type;
    head_ += "\r\nContent-Length: " + std::to_string(reply.body.size()) + "\r\n" + reply.headers;
    if (reply.status == 401)
      head_ += "WWW-Authenticate: Basic realm=\"torchrig\"\r\nWWW-Authenticate: Bearer\r\n";
    if (reply.status == 405) head_ += "Allow: GET, HEAD, POST\r\n";
    if (keeps_alive_ == (version_ == 10))
      head_ += keeps_alive_ ? "Connection: keep-alive\r\n" : "Connection: close\r\n";
    head_ += "\r\n";
  }

  void on_sent() {
    const bool goes_on = keeps_alive_;
    std::string().swap(body_);
    room_.reset();
    if (input_has_ended_ && buffer_.size() == 0) return close();
    if (goes_on) {
      read_header();
      if (server_.is_draining) close_if_idle();
      return;
    }
    // Closing with bytes unread would reset the connection, and the client could lose the answer.
    ErrorCode ignored;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored);
    expire_at(ServerClock::now() + std::chrono::seconds(1));
    discard_the_rest();
  }

  void discard_the_rest() {
    static thread_local std::array<char, kSmallBody> unread;
    socket_.async_read_some(asio::buffer(unread), then(&Connection::discard_the_rest));
  }

  HttpServer::State& server_;
  tcp::socket socket_;
  asio::steady_timer timer_;
  bool is_timed_ = false;
  ServerClock::time_point deadline_;
  boost::beast::flat_buffer buffer_{2 * kSmallBody};
  std::optional<Parser> parser_;
  std::shared_ptr<BodyRoom> room_;
  std::shared_ptr<Call> call_;
  uint64_t number_ = 0;
  std::string head_;
  std::string body_;
  size_t bytes_sent_ahead_ = 0;
  bool is_in_request_ = false;
  bool wants_no_body_ = false;
  bool is_openais_ = false;
  bool is_compressed_ = false;
  unsigned version_ = 11;
  bool keeps_alive_ = false;
  bool is_watching_ = false;
  bool input_has_ended_ = false;
  char peeked_ = 0;
};

}  // namespace

int http_status(Status status) {
  constexpr std::array kCodes{200, 400, 404, 409, 413, 429, 500, 503};
  return kCodes.at(static_cast<size_t>(status));
}

void HttpServer::State::listen() {
  try {
    tcp::resolver resolver(context);
    const tcp::endpoint wanted =
        *resolver.resolve(options.host, std::to_string(options.port)).begin();
    if (!wanted.address().is_loopback() && options.token.empty() && !options.allow_no_token) {
      fail("Anyone who reaches ", quote(options.host),
           " could use the server, since it has no token. Set TORCHRIG_TOKEN for torchrig serve, "
           "or ServerOptions::token. If you want none, add --allow-no-token, or set "
           "ServerOptions::allow_no_token.");
    }
    acceptor = tcp::acceptor(context, wanted);
    address = acceptor.local_endpoint();
  } catch (const boost::system::system_error& error) {
    fail("Cannot listen on ", quote(options.host), ", port ", options.port, ": ",
         error.code().message(), ". Choose a free port, and an address of this machine.");
  }
  // The rest of the descriptors are for files of weights, and for the program.
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0)
    options.max_connections =
        static_cast<int>(std::min<rlim_t>(options.max_connections, limit.rlim_cur / 4 * 3));
}

void HttpServer::State::accept() {
  acceptor.async_accept([this](const ErrorCode& error, tcp::socket socket) {
    if (!error) std::make_shared<Connection>(*this, std::move(socket))->start();
    if (!acceptor.is_open()) return;
    if (!error && std::cmp_less(connections.size(), options.max_connections + 64)) return accept();
    // Descriptors have run out, or are about to. New connections wait in the system's queue.
    pause.expires_after(std::chrono::milliseconds(50));
    pause.async_wait([this](const ErrorCode& /*error*/) { accept(); });
  });
}

void HttpServer::State::close_all_that_are_idle() {
  is_draining = true;
  acceptor.close();
  for (Connection* connection : connections) connection->close_if_idle();
}

HttpServer::HttpServer(const HttpOptions& options, Handler handler)
    : state_(new State{options, std::move(handler)}) {
  state_->listen();
  state_->accept();
  state_->thread = std::thread([this] {
    while (!state_->context.stopped()) {
      try {
        state_->context.run();
      } catch (const std::bad_alloc&) {
        continue;  // That connection's timer closes it.
      }
    }
  });
}

HttpServer::~HttpServer() {
  state_->context.stop();
  if (state_->thread.joinable()) state_->thread.join();
}

void HttpServer::drain() {
  asio::post(state_->context, [this] { state_->close_all_that_are_idle(); });
  if (state_->thread.joinable()) state_->thread.join();
}

int HttpServer::port() const {
  return state_->address.port();
}

std::string HttpServer::url() const {
  return concat("http://", state_->address);
}

}  // namespace torchrig::detail
