-- Edits a hash. Its own fields start with '#', so that they are lost only together with it.
-- ARGV: known stamp, a fresh stamp, then three for each edit: 'set' or 'remove', field, value.
-- Reading a large hash whole holds up the server. So a ring of '#edit:N' fields names what each
-- recent call changed, as lines: its stamp, the stamp before, and the fields.
local RING, MAX_LOGGED = 64, 500
local key, known, fresh = KEYS[1], ARGV[1], ARGV[2]
if redis.call('HSETNX', key, '#origin', fresh) == 1 then redis.call('HSET', key, '#stamp', '-' .. fresh) end
local origin, stamp, last = unpack(redis.call('HMGET', key, '#origin', '#stamp', '#last'))
last = tonumber(last) or 0

if #ARGV > 2 then
  local lines = { fresh, stamp }
  for i = 3, #ARGV, 3 do
    lines[#lines + 1] = ARGV[i + 1]
    if ARGV[i] == 'set' then
      redis.call('HSET', key, ARGV[i + 1], ARGV[i + 2])
    elseif redis.call('HGET', key, ARGV[i + 1]) == ARGV[i + 2] then
      redis.call('HDEL', key, ARGV[i + 1])
    end
  end
  stamp, last = fresh, (last + 1) % RING
  local logged = #lines - 2 <= MAX_LOGGED and table.concat(lines, '\n') or ''
  redis.call('HSET', key, '#stamp', stamp, '#last', last, '#edit:' .. last, logged)
end

-- The stamps lead back to the known one, unless an edit is too old, too large, or by version 0.1.
local changes, reached = {}, stamp
for age = 0, RING do
  if reached == known then return { origin, stamp, 0, changes } end
  local line = (redis.call('HGET', key, '#edit:' .. (last - age) % RING) or ''):gmatch('[^\n]+')
  if line() ~= reached then break end
  reached = line()
  for field in line do
    changes[#changes + 1] = field
    changes[#changes + 1] = redis.call('HGET', key, field) or ''
  end
end
return { origin, stamp, 1, redis.call('HGETALL', key) }
