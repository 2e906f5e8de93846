-- The steps of upgrade.rs. KEYS[1] is the hash of old key names, in the slot to work on.
local step = ARGV[1]

if step == 'write' then
  -- ARGV then has each further key's seconds to live, and its value.
  for key = 2, #KEYS do
    local value = ARGV[key * 2 - 1]
    -- A single server's counter keeps its name, so one that is there already is newer.
    if #value % 8 == 4 or not redis.call('GET', KEYS[key]) then
      redis.call('SETEX', KEYS[key], ARGV[key * 2 - 2], value)
    end
  end
  return
elseif step == 'progress' then
  if ARGV[2] then redis.call('HSET', KEYS[1], 'cluster', ARGV[2]) end
  return redis.call('HGET', KEYS[1], 'cluster')
end

-- Reads the old counters of one page of a scan. ARGV then has the cursor and the keys' prefix.
local pattern = ARGV[3] .. '*:' .. ('[0-9a-f]'):rep(8) .. ':*'
local page = redis.call('SCAN', ARGV[2], 'MATCH', pattern, 'COUNT', 1000)
local now, counters = tonumber(redis.call('TIME')[1]), {}
for _, key in ipairs(page[2]) do
  -- A value is some doubles, and ends in four bytes for the second at which it expires. Between them,
  -- a single server's has the rest of the trailer of counters.lua, whose last byte marks a debt.
  local value = redis.call('MGET', key)[1] or ''
  local is_single = #value % 8 == 6
  if is_single then value = value:sub(1, -6) .. '\0' .. value:sub(-4) end
  local seconds = (is_single or #value % 8 == 4) and struct.unpack('<I', value, #value - 3) - now or 0
  if seconds > 0 then counters[#counters + 1] = { key:sub(#ARGV[3] + 1), seconds, value } end
end
return { page[1], counters }
