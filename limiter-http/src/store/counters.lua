-- Decides on a batch of requests, in order. It reads all counters before it writes any.
-- wire.rs packs the batch and unpacks the reply. Times are in microseconds.
local call, pack, unpack_from = redis.call, struct.pack, struct.unpack
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local ADJUST, READ = 1, 2 -- A charge is 0.
local BUCKET, FIXED_WINDOW, SLIDING_WINDOW, SLIDING_LOG = 1, 2, 3, 4
local NEVER = -1
local DAY = 86400000000
local MAX_DEBT_TIME, MAX_OVERDRAFT = 730 * DAY, 4294967295
-- A stored value ends in the algorithm and time that it was counted by, whether it is a debt, and
-- the second at which it expires.
local TRAILER, TRAILER_BYTES = '<BdBI', 14

local KEYS, batch, all_terms = KEYS, ARGV[1], ARGV[2]
local counters, DEBTS, UPGRADE = #KEYS - 2, KEYS[#KEYS - 1], KEYS[#KEYS]
local now, spare_seconds, max_debts, at = unpack_from('<ddd', batch)
local clock = call('TIME')
local this_second = clock[1] + 0
local real_now = this_second * 1000000 + clock[2]
if now == 0 then now = real_now end

-- Each algorithm takes a key's value (false if it has none), a cost and the rule's two terms. It gives
-- the wait, what is used, when that renews, and if the cost fits the new value and how long it matters.
-- With `charged_at` the cost is an adjustment, and always fits: it is charged now, or if it is below
-- zero, given back to the window of that time. A window also takes whether it slides.

-- By how much a challenge's passes, or settled costs, may overdraw the current claim's bucket.
local overdraft = 0

-- After a limit is lowered a bucket is empty at worst, unless its rule allows an overdraft.
local function max_debt(capacity, price, overdraft)
  return min(capacity + overdraft, MAX_DEBT_TIME / price)
end

-- A longer value has a third number: the usage that did not fit when it was carried into the bucket.
local BUCKET_BYTES = 16 + TRAILER_BYTES

-- The debt is in tokens and kept apart from its time, so that doubles hold whole tokens exactly.
local function bucket(value, cost, capacity, price, charged_at)
  local debt, since = 0, now
  if value then
    debt, since = unpack_from('<dd', value)
    if #value > BUCKET_BYTES then debt = max(debt, min(debt + unpack_from('<d', value, 17), capacity)) end
    if debt > capacity then debt = min(debt, max_debt(capacity, price, overdraft)) end
    if now > since then
      debt, since = debt - (now - since) / price, now
      if debt < 1e-9 then debt = 0 end
    end
  end
  local owed = debt + cost
  if charged_at then
    owed = min(max(owed, 0), max_debt(capacity, price, MAX_OVERDRAFT))
  elseif owed > capacity + 1e-9 then
    return max(ceil((owed - capacity) * price - 0.001), 1), debt, 0
  end
  return 0, debt, 0, pack('<dd', owed, since), owed * price
end

-- Every call makes its functions anew, which is slow. So the rest are made on demand.
local function windows()
  -- A window of this length, which is the average, is a calendar month.
  local MONTH, MAX_COUNT = 2629746000000, 2147483647

  -- When a window starts. They are numbered from 1970.
  local function start_of(number, length)
    if length ~= MONTH then return number * length end
    -- In years that start in March, a leap day comes last, and every five months have 153 days.
    local year, month = 1969 + floor((number + 10) / 12), (number + 10) % 12
    local days = year * 365 + floor(year / 4) - floor(year / 100) + floor(year / 400)
    return (days + floor((month * 153 + 2) / 5) - 719468) * DAY
  end

  local function number_at(time, length)
    local number = floor(time / length)
    if length ~= MONTH then return number end
    -- A month starts within days of where the average puts it.
    if time < start_of(number, MONTH) then return number - 1 end
    return time < start_of(number + 1, MONTH) and number or number + 1
  end

  local function window(value, cost, limit, period, charged_at, slides)
    local number, current, previous = number_at(now, period), 0, 0
    if value then
      local kept, count, before = unpack_from('<ddd', value)
      if kept == number or kept == number + 1 then
        number, current, previous = kept, count, before
      elseif slides and kept + 1 == number then
        previous = count
      end
    end
    local ends, length, next_length = start_of(number + 1, period), period, period
    if period == MONTH then
      length, next_length = ends - start_of(number, MONTH), start_of(number + 2, MONTH) - ends
    end
    local left = ends - now
    local used, room = current + ceil(previous * min(left, length) / length), limit - cost
    if charged_at then
      local age = cost < 0 and number - number_at(charged_at, period) or 0
      if age == 0 then current = min(max(current + cost, 0), MAX_COUNT) end
      if age == 1 then previous = max(previous + cost, 0) end
    elseif used <= room then
      current = current + cost
    elseif not slides then
      return left, used, left
    elseif current <= room then
      return max(left - floor((room - current) * length / previous), 1), used, left
    else
      return left + next_length - floor(room * next_length / current), used, left
    end
    return 0, used, left, pack('<ddd', number, current, previous), slides and left + next_length or left
  end

  return window, number_at, start_of
end

local function logs()
  -- A log is the times at which its units leave the window, in order, eight bytes each.
  local function entry(log, index)
    return (unpack_from('<d', log, index * 8 + 1))
  end

  local function first_after(log, time)
    local low, high = 0, floor(#log / 8)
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
    if cost < 0 then
      if charged_at + length <= now then return 0, used, renews end
      local start = first_after(log, charged_at + length - 1) * 8
      return 0, used, renews, log:sub(1, start) .. log:sub(start - cost * 8 + 1), length
    end
    if used + cost > limit and not charged_at then
      return entry(log, used + cost - limit - 1) - now, used, renews
    end
    local leaves = max(now + length, used > 0 and entry(log, used - 1) or 0)
    log = log .. pack('<d', leaves):rep(min(cost, limit))
    -- The newest `limit` entries alone decide every wait.
    return 0, used, renews, charged_at and log:sub(-limit * 8) or log, leaves - now
  end

  return sliding_log, entry, first_after
end

local function conversions()
  local _, number_at, start_of = windows()
  local _, entry, first_after = logs()

  -- A value counted by another algorithm or time becomes a list of charges, each a time and an
  -- amount, which any algorithm can take up. counters/usage.rs does the same in memory.
  local function export(value, algorithm, time, new_price)
    local charges = {}
    if algorithm == BUCKET then
      -- Nothing says when the rate changed, so the caller has had the faster of the two.
      local _, debt = bucket(value, 0, math.huge, min(time, new_price))
      charges[1] = { now, debt }
    elseif algorithm == SLIDING_LOG then
      for index = first_after(value, now), #value / 8 - 1 do
        charges[#charges + 1] = { entry(value, index) - time, 1 }
      end
    else
      local number, current, previous = unpack_from('<ddd', value)
      local oldest = number_at(now, time) - (algorithm == SLIDING_WINDOW and 1 or 0)
      if number - 1 >= oldest then charges[1] = { min(now, start_of(number, time) - 1), previous } end
      if number >= oldest then charges[#charges + 1] = { min(now, start_of(number + 1, time) - 1), current } end
    end
    return charges
  end

  -- Gives the value, and how long it matters. Only a bucket's own debt overdraws another bucket.
  local function import(charges, algorithm, limit, time, is_debt)
    if algorithm == BUCKET then
      local debt, whole, since, most = 0, 0, now, max_debt(limit, time, is_debt and overdraft or 0)
      for _, charge in ipairs(charges) do
        local refilled = max(charge[1] - since, 0) / time
        debt, whole = min(max(debt - refilled, 0) + charge[2], most), max(whole - refilled, 0) + charge[2]
        since = charge[1]
      end
      return pack('<dd', debt, since) .. (whole > debt and pack('<d', whole - debt) or ''), debt * time
    elseif algorithm == SLIDING_LOG then
      local entries = {}
      for index, charge in ipairs(charges) do
        entries[index] = pack('<d', charge[1] + time):rep(min(ceil(charge[2] - 1e-9), limit))
      end
      return table.concat(entries), time
    end
    local number, counts = number_at(now, time), { 0, 0 }
    local kept = algorithm == SLIDING_WINDOW and 2 or 1
    for _, charge in ipairs(charges) do
      local age = max(number - number_at(charge[1], time), 0)
      if age < kept then counts[age + 1] = counts[age + 1] + ceil(charge[2] - 1e-9) end
    end
    return pack('<ddd', number, counts[1], counts[2]), start_of(number + kept, time) - now
  end

  return export, import
end

-- Version 0.1 named a key by a digest of its rule's numbers. The first call for a rule notes that
-- digest, and until the last such key must have expired, a caller with no key is looked for there.
local old_rules = {}
local function old_value(key, digest, algorithm, limit, time)
  local old = old_rules[digest]
  if old == nil then
    local start = key:match('^{[^}]*}:[^:]*:')
    local noted = call('HGET', UPGRADE, start)
    if not noted then
      noted = pack('<IBdd', digest, algorithm, time, now + time * (algorithm == BUCKET and limit or 2))
      call('HSET', UPGRADE, start, noted)
    end
    local old_digest, old_algorithm, old_time, ends = unpack_from('<IBdd', noted)
    old = now < ends and { start .. string.format('%08x', old_digest), old_algorithm, old_time }
    old_rules[digest] = old
  end
  local value = old and call('GET', old[1] .. key:sub(#old[1] + 1))
  if value then return value:sub(1, -5), old[2], old[3] end
end

-- KEYS names each counter once. Lua cannot unpack many more than a thousand values at a time.
local at_once = min(counters, 1000)
local stored = call('MGET', unpack(KEYS, 1, at_once))
for key = 1001, counters do stored[key] = call('GET', KEYS[key]) end

-- By key: its value or false; its rule's terms; the expiry of a value that is stored by those terms;
-- how long a changed value matters; and whether it is a debt, or may become one.
-- Growing a table is slow, so those that every key is in start at their full size, filled with nil.
local EMPTY, is_debt, debts_allowed = {}, {}, {}
local values, terms_of = { unpack(EMPTY, 1, at_once) }, { unpack(EMPTY, 1, at_once) }
local expiries, lifetimes = { unpack(EMPTY, 1, at_once) }, { unpack(EMPTY, 1, at_once) }
local algorithms, export, import = { bucket }

-- The current claim's terms. Most claims share theirs with others, and unpacking is slow.
local unpacked, terms, terms_at, count = {}
local algorithm, time, op, enforces, is_last, is_forgeable, digest, cost, limit, charged_at, never

local reply, replies = { pack('<d', now), unpack(EMPTY, 1, at_once) }, 1
-- Four items for each earlier claim of the current request that would change its key.
local staged, items, enforced_fit, all_fit = {}, 0, true, true
local length = #batch
while at <= length do
  local key, offset
  key, offset, at = unpack_from('<II', batch, at)
  if offset ~= terms_at then
    terms_at, terms = offset, unpacked[offset] or { unpack_from('<BdBBBBIIddd', all_terms, offset) }
    unpacked[offset] = terms
    algorithm, time, op, enforces, is_last, is_forgeable, digest, overdraft, cost, limit, charged_at = unpack(terms)
    charged_at = op == ADJUST and charged_at
    never = cost == NEVER and not charged_at
    if never then cost = 0 end
    count = algorithms[algorithm] or (algorithm == SLIDING_LOG and logs or windows)()
    algorithms[algorithm] = count
  end
  local value = values[key]
  if value == nil then
    local old_algorithm, old_time, debt, expiry
    value = stored[key]
    if value then
      old_algorithm, old_time, debt, expiry = unpack_from(TRAILER, value, #value - TRAILER_BYTES + 1)
      if debt == 1 then is_debt[key] = true end
      -- The others read only the start of a value.
      if old_algorithm == SLIDING_LOG then value = value:sub(1, -TRAILER_BYTES - 1) end
    else
      value, old_algorithm, old_time = old_value(KEYS[key], digest, algorithm, limit, time)
    end
    if expiry and old_algorithm == algorithm and old_time == time then
      expiries[key] = expiry
    elseif value then
      if not export then export, import = conversions() end
      local charges = export(value, old_algorithm, old_time, algorithm == BUCKET and time or math.huge)
      value, lifetimes[key] = import(charges, algorithm, limit, time, old_algorithm == BUCKET and #value <= BUCKET_BYTES)
    end
    values[key], terms_of[key] = value or false, terms
  end
  -- reset.lua has already given back what was charged before it.
  local is_void = cost < 0 and charged_at < tonumber(call('GET', KEYS[key] .. ':reset') or 0)
  local wait, used, renews, changed, lifetime = count(value, cost, limit, time, charged_at, algorithm == SLIDING_WINDOW)
  if cost == 0 then wait = never and NEVER or 0 end -- What is free fits even a caller who is over the limit.
  replies = replies + 1
  reply[replies] = pack('<ddd', wait, used, renews)
  -- One request with a made-up key never makes a debt, and such keys get only half of the room.
  local spent = used + cost
  if (spent >= 10 or spent * 2 >= limit) and cost >= 0 and (is_forgeable == 0 or used > 0 or charged_at) then
    debts_allowed[key] = max_debts / (1 + is_forgeable)
  end
  -- The enforced claims are all charged or none is, and the observed ones only if every claim fits.
  if wait ~= 0 then
    all_fit, enforced_fit = false, enforced_fit and enforces == 0
  elseif changed and cost ~= 0 and op ~= READ and not is_void then
    if is_last == 1 and all_fit and items == 0 then
      values[key], lifetimes[key] = changed, lifetime
    else
      staged[items + 1], staged[items + 2], staged[items + 3], staged[items + 4] = key, enforces, changed, lifetime
      items = items + 4
    end
  end
  if is_last == 1 then
    for item = 1, enforced_fit and items or 0, 4 do
      if all_fit or staged[item + 1] == 1 then
        values[staged[item]], lifetimes[staged[item]] = staged[item + 2], staged[item + 3]
      end
    end
    items, enforced_fit, all_fit = 0, true, true
  end
end

-- A full server evicts the keys that expire soonest, however much they hold. So a debt has no
-- expiry of the server's: it is listed in DEBTS, and probe.lua deletes it.
local debts, texts = nil, {}
for key = 1, counters do
  local value, lifetime = values[key], lifetimes[key]
  if lifetime then
    local becomes_debt = debts_allowed[key] and not is_debt[key] and lifetime > 2000000
    if becomes_debt then
      debts = debts or call('ZCARD', DEBTS)
      becomes_debt = debts < debts_allowed[key]
    end
    local expiry = not becomes_debt and expiries[key]
    if expiry and expiry * 1000000 >= real_now + lifetime and #stored[key] == #value + TRAILER_BYTES then
      -- This costs the server half of what setting an expiry does.
      call('SETRANGE', KEYS[key], '0', value)
    else
      local seconds, debt = ceil(lifetime / 1000000) + spare_seconds, becomes_debt or is_debt[key]
      expiry = this_second + seconds
      value = value .. pack(TRAILER, terms_of[key][1], terms_of[key][2], debt and 1 or 0, expiry)
      if becomes_debt then debts = debts + call('ZADD', DEBTS, expiry, KEYS[key]) end
      if debt then
        call('SET', KEYS[key], value)
      else
        -- Turning a number into text is slow, and most keys share a few lifetimes.
        texts[seconds] = texts[seconds] or string.format('%d', seconds)
        call('SETEX', KEYS[key], texts[seconds], value)
      end
    end
  end
end
return table.concat(reply, '', 1, replies)
