-- Deletes one counter, and the one that version 0.1 left in its place (see counters.lua).
-- KEYS: the counter, and the hash of old key names.
local start, caller = KEYS[1]:match('^({[^}]*}:[^:]*:)%x+(:%x*)$')
local noted = start and redis.call('HGET', KEYS[2], start)
if noted then redis.call('DEL', start .. string.format('%08x', (struct.unpack('<I', noted))) .. caller) end
redis.call('DEL', KEYS[1])
