-- For wrk on one thread: posts the lines of the file that its argument names, in turn, and ends with a line of JSON.
-- The time is that until the last answer, so that a batch which the load's end cuts off does not count.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } instant; int clock_gettime(int clock, instant* time);")
local CLOCK_MONOTONIC, instant = 1, ffi.new("instant")
local requests, sent, start, worker = {}, 0, nil, nil

local function now()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, instant)
  return tonumber(instant.s) + tonumber(instant.ns) / 1e9
end

function setup(thread) worker = thread end

function init(args)
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
  start, seconds = now(), 0
end

function request()
  sent = sent % #requests + 1
  return requests[sent]
end

function response() seconds = now() - start end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"answers": %d, "seconds": %f, "p99_ms": %f, "errors": %d}',
    summary.requests, worker:get("seconds"), latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
