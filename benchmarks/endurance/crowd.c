// Repeats one HTTP request against a port on loopback, faster than Python could, and never heeds
// Retry-After. Some clients ask again as soon as they are answered. Others arrive by the clock,
// each on an idle connection or else a new one. wrk cannot do that: it waits for its answers.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

// crowd.py mirrors these two.
struct Load {
  int port, request_file, request_size, clients, most_lines;
  double rate, onset, seconds;
};

struct Tally {  // of what happens after the onset
  long sent, useful, refused, unexpected, lines;
  double first_useful, last_useful, slowest_refusal;
};

struct Line {
  int socket, status;
  bool insistent;
  off_t written;
  long unread;  // of the answer, once its head has come
  double asked;
};

static struct Load load;
static struct Tally tally;
static struct Line *lines, **idle;
static int poller, idle_count;
static double start;

static double clock_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9 - start;
}

static struct Line* dial(bool insistent) {
  struct Line* const line = &lines[tally.lines++];
  line->socket = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  line->insistent = insistent;
  setsockopt(line->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  setsockopt(line->socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
  const struct sockaddr_in server = {AF_INET, htons(load.port), {htonl(INADDR_LOOPBACK)}, {0}};
  tally.unexpected += connect(line->socket, &server, sizeof server) && errno != EINPROGRESS;
  struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {line}};
  epoll_ctl(poller, EPOLL_CTL_ADD, line->socket, &event);
  return line;
}

// From a file, so that no body is copied.
static void write_more(struct Line* line) {
  while (line->written < load.request_size &&
         sendfile(line->socket, load.request_file, &line->written,
                  load.request_size - line->written) > 0) {
  }
}

static void ask(struct Line* line, double now) {
  tally.sent += now > load.onset;
  line->asked = now;
  line->written = line->unread = line->status = 0;
  write_more(line);
}

static void count(const struct Line* line, double now) {
  if (line->status != 200 && line->status != 503) ++tally.unexpected;
  if (now < load.onset) return;
  if (line->status == 200) {
    if (!tally.useful++) tally.first_useful = now;
    tally.last_useful = now;
  } else {
    ++tally.refused;
    if (now - line->asked > tally.slowest_refusal) tally.slowest_refusal = now - line->asked;
  }
}

// The server writes a head in one piece.
static void read_more(struct Line* line, double now) {
  static char text[1 << 16];
  ssize_t size = sizeof text - 1;
  while (size == sizeof text - 1 && (size = read(line->socket, text, size)) > 0) {
    if (!line->status) {
      text[size] = 0;
      line->status = atoi(text + strlen("HTTP/1.1"));
      if (line->status == 503 && !strstr(text, "retry-after: ")) line->status = -1;
      line->unread = strstr(text, "\r\n\r\n") + 4 - text +
                     atol(strstr(text, "content-length: ") + strlen("content-length: "));
    }
    if (!(line->unread -= size)) count(line, now);
  }
  if (size == 0 || (size < 0 && errno != EAGAIN)) ++tally.unexpected;  // the line was cut
}

static void attend(struct Line* line, unsigned events, double now) {
  if (events & EPOLLIN) read_more(line, now);
  write_more(line);
  if (!line->status || line->unread || line->written < load.request_size) return;
  line->status = 0;
  if (line->insistent) {
    ask(line, now);
  } else {
    idle[idle_count++] = line;
  }
}

struct Tally run(struct Load given) {
  load = given;
  tally = (struct Tally){0};
  lines = calloc(load.most_lines, sizeof *lines);
  idle = calloc(load.most_lines, sizeof *idle);
  idle_count = 0;
  poller = epoll_create1(0);
  start += clock_seconds();
  for (int i = 0; i < load.clients; ++i) ask(dial(true), 0);
  long arrivals = 0;
  for (double now; (now = clock_seconds()) < load.onset + load.seconds;) {
    for (; arrivals < now * load.rate; ++arrivals) {
      if (idle_count) {
        ask(idle[--idle_count], now);
      } else if (tally.lines < load.most_lines) {
        ask(dial(false), now);
      }
    }
    struct epoll_event events[1024];
    const int ready = epoll_wait(poller, events, 1024, 1);
    now = clock_seconds();
    for (int i = 0; i < ready; ++i) attend(events[i].data.ptr, events[i].events, now);
  }
  for (int i = 0; i < tally.lines; ++i) close(lines[i].socket);
  close(poller);
  free(lines);
  free(idle);
  return tally;
}
