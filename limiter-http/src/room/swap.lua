-- Reads a room's ledger, or replaces it if its stamp is still the one that the caller knows.
-- ARGV: known stamp [new stamp, new ledger].
-- Replies with the time in milliseconds, the stamp, and the ledger unless the caller has it.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stamp = redis.call('HGET', KEYS[1], 'stamp') or '0'
if stamp ~= ARGV[1] then
  return { now, stamp, redis.call('HGET', KEYS[1], 'ledger') or '' }
end
if #ARGV == 3 then
  stamp = ARGV[2]
  redis.call('HSET', KEYS[1], 'stamp', stamp, 'ledger', ARGV[3])
end
return { now, stamp, '' }
