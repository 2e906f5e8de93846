-- Sets one host's count of a caller's leases: those that it holds, and as many more of those that it
-- wants as the limit allows. Returns how many the other hosts hold.
local call, key, host = redis.call, KEYS[1], ARGV[1]
local held, wanted, limit, seconds = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
-- The value has an entry for each host: its id, its count, and the second at which that expires.
local ENTRY, ENTRY_BYTES = '<c8I4I4', 16

local now, value = tonumber(call('TIME')[1]), call('GET', key) or ''
local entries, elsewhere = {}, 0
for at = 1, #value, ENTRY_BYTES do
  local owner, count, expires = struct.unpack(ENTRY, value, at)
  if owner ~= host and expires > now then
    entries[#entries + 1], elsewhere = value:sub(at, at + ENTRY_BYTES - 1), elsewhere + count
  end
end
local own = math.max(held, math.min(held + wanted, limit - elsewhere))
if own > 0 then entries[#entries + 1] = struct.pack(ENTRY, host, own, now + tonumber(seconds)) end
if #entries > 0 then call('SETEX', key, seconds, table.concat(entries)) else call('DEL', key) end
return elsewhere
