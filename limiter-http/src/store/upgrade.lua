-- The steps of upgrade.rs. KEYS[1] is the hash of old key names, in the slot to work on.
local step = ARGV[1]

if step == 'write' then
  -- ARGV then has each further key's seconds to live, and its value.
  for key = 2, #KEYS do redis.call('SETEX', KEYS[key], ARGV[key * 2 - 2], ARGV[key * 2 - 1]) end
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
  -- An old value is some doubles, and then four bytes for the second at which it expires.
  local value = redis.call('MGET', key)[1]
  local seconds = value and #value % 8 == 4 and struct.unpack('<I', value, #value - 3) - now or 0
  if seconds > 0 then counters[#counters + 1] = { key:sub(#ARGV[3] + 1), seconds, value } end
end
return { page[1], counters }
