-- Deletes one counter, and the one that version 0.1 left in its place (see counters.lua).
-- KEYS: the counter, and the hash of old key names.
-- ARGV: the time in microseconds (0 for the store's), and for how many seconds to remember it.
local start, caller = KEYS[1]:match('^({[^}]*}:[^:]*:)%x+(:%x*)$')
local noted = start and redis.call('HGET', KEYS[2], start)
if noted then redis.call('DEL', start .. string.format('%08x', (struct.unpack('<I', noted))) .. caller) end
redis.call('DEL', KEYS[1])
local clock = redis.call('TIME')
local now = ARGV[1] ~= '0' and ARGV[1] or string.format('%.0f', clock[1] * 1000000 + clock[2])
redis.call('SETEX', KEYS[1] .. ':reset', ARGV[2], now)
