-- For wrk: posts the file that its argument names, and ends with a line of JSON.
-- Each request has a random number below the second argument in place of a * in the path.
function init(args)
  wrk.method = "POST"
  wrk.body = io.open(args[1]):read("*a")
  wrk.headers["Content-Type"] = "application/json"
  local before, after = wrk.path:match("(.*)%*(.*)")
  if before then
    local among = tonumber(args[2])
    math.randomseed(os.time())
    request = function() return wrk.format(nil, before .. math.random(0, among - 1) .. after) end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"per_second": %f, "median_ms": %f, "p99_ms": %f, "errors": %d}',
    1e6 * summary.requests / summary.duration, latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
