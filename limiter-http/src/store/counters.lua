-- Decides on a batch of requests, in order. It reads everything before it writes anything.
-- wire.rs packs the batch and unpacks the reply. Times are in microseconds.
local pack, unpack_from = struct.pack, struct.unpack
local floor, ceil = math.floor, math.ceil
local REFUND = 1 -- A charge is 0, and a read 2.
local NEVER = -1

local now, spare_seconds, at = unpack_from('<dd', ARGV[1])
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- Each algorithm takes a key's value (false if it has none), a cost and the rule's two terms. It gives
-- the wait, what is used, when that renews, and if the cost fits the new value and how long it matters.
-- With `charged_at` it gives the cost back.

-- The debt is in tokens and kept apart from its time, so that doubles hold whole tokens exactly.
local function bucket(value, cost, capacity, price, charged_at)
  local debt, since = 0, now
  if value then
    debt, since = unpack_from('<dd', value)
    if now > since then
      debt, since = debt - (now - since) / price, now
      if debt < 1e-9 then debt = 0 end
    end
  end
  local owed = charged_at and math.max(debt - cost, 0) or debt + cost
  if owed > capacity + 1e-9 then
    return math.max(ceil((owed - capacity) * price - 0.001), 1), debt, 0
  end
  return 0, debt, 0, pack('<dd', owed, since), owed * price
end

local function window(value, cost, limit, length, charged_at, slides)
  local number, current, previous = floor(now / length), 0, 0
  if value then
    local kept, count, before = unpack_from('<ddd', value)
    if kept == number or kept == number + 1 then
      number, current, previous = kept, count, before
    elseif slides and kept + 1 == number then
      previous = count
    end
  end
  local left = (number + 1) * length - now
  local used, room = current + ceil(previous * math.min(left, length) / length), limit - cost
  if charged_at then
    local age = number - floor(charged_at / length)
    if age == 0 then current = math.max(current - cost, 0) end
    if age == 1 then previous = math.max(previous - cost, 0) end
  elseif used <= room then
    current = current + cost
  elseif not slides then
    return left, used, left
  elseif current <= room then
    return math.max(left - floor((room - current) * length / previous), 1), used, left
  else
    return left + length - floor(room * length / current), used, left
  end
  return 0, used, left, pack('<ddd', number, current, previous), slides and left + length or left
end

local function sliding_window(value, cost, limit, length, charged_at)
  return window(value, cost, limit, length, charged_at, true)
end

-- A log is the times at which its units leave the window, in order, eight bytes each.
local function entry(log, index)
  return (unpack_from('<d', log, index * 8 + 1))
end

local function first_after(log, time)
  local low, high = 0, #log / 8
  while low < high do
    local middle = floor((low + high) / 2)
    if entry(log, middle) > time then high = middle else low = middle + 1 end
  end
  return low
end

local function sliding_log(value, cost, limit, length, charged_at)
  local log = value and value:sub(first_after(value, now) * 8 + 1) or ''
  local used = #log / 8
  local renews = used > 0 and entry(log, 0) - now or length
  if charged_at then
    if charged_at + length <= now then return 0, used, renews end
    local start = first_after(log, charged_at + length - 1) * 8
    return 0, used, renews, log:sub(1, start) .. log:sub(start + cost * 8 + 1), length
  end
  if used + cost > limit then
    return entry(log, used + cost - limit - 1) - now, used, renews
  end
  local leaves = math.max(now + length, used > 0 and entry(log, used - 1) or 0)
  return 0, used, renews, log .. pack('<d', leaves):rep(cost), leaves - now
end

local algorithms = { bucket, window, sliding_window, sliding_log }

-- KEYS names each key once. Lua cannot unpack many more than a thousand values at a time.
local values = redis.call('MGET', unpack(KEYS, 1, math.min(#KEYS, 1000)))
for key = 1001, #KEYS do values[key] = redis.call('GET', KEYS[key]) end

local batch, reply, replies = ARGV[1], { pack('<d', now) }, 1
local lifetimes = {}
local keys, enforced, next_values, next_lifetimes = {}, {}, {}, {}
while at <= #batch do
  local errand, claims, charged_at
  errand, claims, charged_at, at = unpack_from('<BHd', batch, at)
  local enforced_fit, all_fit = true, true
  for claim = 1, claims do
    local key, algorithm, enforces, never_fits, cost, limit, time
    key, algorithm, enforces, never_fits, cost, limit, time, at = unpack_from('<IBBBddd', batch, at)
    local wait, used, renews, value, lifetime = algorithms[algorithm](
      values[key], never_fits == 1 and 0 or cost, limit, time, errand == REFUND and charged_at)
    if never_fits == 1 then wait = NEVER end
    if wait ~= 0 then
      all_fit = false
      if enforces == 1 then enforced_fit = false end
    end
    keys[claim], enforced[claim] = key, enforces == 1
    next_values[claim], next_lifetimes[claim] = cost > 0 and value, lifetime
    replies = replies + 1
    reply[replies] = pack('<ddd', wait, used, renews)
  end
  -- The enforced claims are all charged or none is, and the observed ones only if every claim fits.
  if enforced_fit and errand <= REFUND then
    for claim = 1, claims do
      if next_values[claim] and (all_fit or enforced[claim]) then
        values[keys[claim]], lifetimes[keys[claim]] = next_values[claim], next_lifetimes[claim]
      end
    end
  end
end

-- Turning a number into text is slow, and most keys share a few lifetimes.
local texts = {}
for key = 1, #KEYS do
  if lifetimes[key] then
    local seconds = ceil(lifetimes[key] / 1000000) + spare_seconds
    texts[seconds] = texts[seconds] or string.format('%d', seconds)
    redis.call('SETEX', KEYS[key], texts[seconds], values[key])
  end
end
return table.concat(reply)
